import os
import tempfile

import pytest
from scratch_project import Project
from skip_report import SkipReport, allowed_reasons

# These are set before any library is imported, and the processes that tests start inherit them.
os.environ.update(
    HF_HUB_OFFLINE="1",  # no test may need the network
    HF_HUB_DISABLE_TELEMETRY="1",
    # The models are so small that threads and progress bars take longer than the work.
    HF_DEACTIVATE_ASYNC_LOAD="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MKL_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
# These change what pytest prints. A test that is about one sets it, and so no result depends on where the tests run.
for name in ("CI", "BUILD_NUMBER", "GITHUB_WORKSPACE", "FORCE_COLOR", "PY_COLORS"):
    os.environ.pop(name, None)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        run = os.environ.get("ALLOWED_SKIPS")
        allowed = allowed_reasons(config.rootpath / ".ci" / "allowed-skips.toml", run) if run else None
        config.pluginmanager.register(SkipReport(allowed))
        # The workers of xdist share it, so transformers computes each reference once, and never from an earlier run.
        cache = tempfile.TemporaryDirectory(prefix="reference-outputs-")
        config.add_cleanup(cache.cleanup)
        os.environ["CKPTGUARD_CACHE_DIR"] = cache.name


@pytest.fixture
def project(pytester):
    return Project(pytester.path)
