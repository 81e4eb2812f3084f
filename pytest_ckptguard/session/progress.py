"""A note at the cursor while a long item runs, on a terminal only."""

import sys
import time

import pytest

_QUIET_SECONDS = 1.0
_INTERVAL = 0.2


class Progress:
    """Shows how far one item has got, once it has run for a second."""

    def __init__(self, config: pytest.Config) -> None:
        self._writer = config.get_terminal_writer() if config.pluginmanager.has_plugin("terminalreporter") else None
        self._next = time.monotonic() + _QUIET_SECONDS
        self._shown = 0

    def show(self, text: str) -> None:
        """Show the text at the cursor. An empty one takes the note away."""
        if not (time.monotonic() >= self._next if text else self._shown) or not self._writer or not sys.stdout.isatty():
            return
        self._next = time.monotonic() + _INTERVAL
        # Backspaces cannot cross a line's end, so the note must not wrap.
        room = max(self._writer.fullwidth - self._writer.width_of_current_line - 1, 0)
        note = f" {text}"[:room] if text else ""
        padded = note.ljust(self._shown)
        print(padded + "\b" * len(padded), end="", flush=True)
        self._shown = len(note)
