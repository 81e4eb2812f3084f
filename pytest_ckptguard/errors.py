"""Errors that are the user's to mend, and are shown as a message with no traceback."""

__all__ = ["BaselineError", "CannotBuild", "CheckpointError", "CkptguardError", "SettingsError"]

HOW_TO_SKIP = "To leave a family out, give it a `skip` with a reason under `per-family` in the settings"


class CkptguardError(Exception):
    """The base of all errors here. The message names the cause and, where there is one, the way out."""


class SettingsError(CkptguardError):
    """The settings file, a marker or a command is used wrongly."""


class BaselineError(CkptguardError):
    """The baseline file cannot be read or written."""


class CheckpointError(CkptguardError, ValueError):
    """A checkpoint that should be valid is absent, malformed, too large, or needs an extra."""


class CannotBuild(CkptguardError):
    """A case cannot be written on this machine, so its verdict is ``skipped``."""
