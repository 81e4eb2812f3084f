"""Check that model loaders refuse malformed checkpoints, under ``python`` and ``python -O``."""

TYPE_CHECKING = False  # importing typing would slow down `ckptguard check`
if TYPE_CHECKING:
    from pytest_ckptguard.checkpoints.engine.program import run_program
    from pytest_ckptguard.formats.checkpoint import Checkpoint

__all__ = ["Checkpoint", "run_program"]

# Lets a conftest name this package in its own pytest_plugins.
pytest_plugins = ["pytest_ckptguard.plugin"]


def __getattr__(name: str) -> object:
    # Checkpoint needs numpy, which a run that does not use the plugin must not pay for.
    if name == "Checkpoint":
        from pytest_ckptguard.formats.checkpoint import Checkpoint

        return Checkpoint
    if name == "run_program":
        from pytest_ckptguard.checkpoints.engine.program import run_program

        return run_program
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
