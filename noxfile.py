"""The supported range of Python and pytest, and the ways to install the package."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["oldest", "newest"]
nox.options.error_on_missing_interpreters = True
ROOT = Path(__file__).parent


@nox.session(python="3.10", venv_backend="uv")
def oldest(session):
    """The lowest version that pyproject.toml allows of Python and of every dependency."""
    session.install("--resolution=lowest-direct", ".[test,onnx]")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session(python="3.10", venv_backend="uv", venv_params=["--system-site-packages"])
def old_libraries(session):
    """The oldest torch and transformers. torch must be in Python 3.10 itself, since PyPI's build needs CUDA."""
    session.install(".[test]", "transformers==4.57.*")
    session.run("python", "-c", "import importlib.metadata as m; assert m.version('torch').startswith('2.6.')")
    session.run("pytest", *session.posargs)


@nox.session(python="3.15", venv_backend="uv")
def newest(session):
    session.install(".[test]", "pytest>=9")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
@nox.parametrize("source", ["wheel", "sdist", "git"])
def packages(session, source):
    """Install it as a stranger would, and run an example outside the checkout. `git` takes the last commit."""
    scratch = Path(session.create_tmp()).resolve()
    shutil.rmtree(scratch)
    if source == "git":
        package = f"git+{ROOT.as_uri()}"
    else:
        session.install("build")
        session.run("python", "-m", "build", f"--{source}", "--outdir", scratch / "dist")
        [package] = map(str, (scratch / "dist").iterdir())
    session.install(package, "safetensors")
    session.chdir(shutil.copytree(ROOT / "examples" / "model_zoo", scratch / "model_zoo"))
    session.run("ckptguard", "check")
    session.run("pytest", "-p", "ckptguard", "-q", "--ckptguard-report=report.html")
