"""The worker's ends of its connections to the parent."""

import os
from os import getpid  # by name, since a test may patch the module
from typing import IO, Any

from pytest_ckptguard.worker import messages


class Outlet:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pid = getpid()

    def send(self, message: messages.Message) -> None:
        if getpid() != self._pid:  # a test forked, and its child ran on into pytest
            os._exit(0)
        self._file.write(messages.encode(message))
        self._file.flush()


class Channel(Outlet):
    """The pipes, moved off the standard streams so that no test can read, write or close them."""

    def __init__(self) -> None:
        super().__init__(os.fdopen(os.dup(1), "wb"))
        self._incoming = os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def receive(self) -> Any:
        data = self._incoming.read(int.from_bytes(self._incoming.read(8), "little"))
        return messages.decode(data) if data else messages.Stop()
