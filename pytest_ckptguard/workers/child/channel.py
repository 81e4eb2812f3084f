"""The worker's connection to the parent."""

import os
from typing import Any

from pytest_ckptguard.workers.protocol import messages


class Channel(messages.MessageWriter):
    """The pipes to the parent, moved off the standard streams so that no test can read, write or close them."""

    def __init__(self) -> None:
        super().__init__(os.fdopen(os.dup(1), "wb"))
        self._incoming = os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def receive(self) -> Any:
        data = self._incoming.read(int.from_bytes(self._incoming.read(8), "little"))
        return messages.decode(data) if data else messages.Stop()

    def ask(self, message: messages.Message) -> Any:
        self.send(message)
        return self.receive()
