"""A loader that reads every file and checks nothing, so that its baseline lists nearly every case id."""

import contextlib


def load(folder):
    assert folder.is_dir()
    for file in folder.iterdir():
        with contextlib.suppress(OSError):
            file.read_bytes()
