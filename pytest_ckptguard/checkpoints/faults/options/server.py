"""The process that runs transformers for ``cache``. It answers each line of its input by writing a file of siblings."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.options.search import find_siblings
from pytest_ckptguard.checkpoints.model.outputs import Inputs


def serve() -> None:
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    for line in sys.stdin.buffer:
        name, (config, shapes, inputs) = json.loads(line)
        file = Path(name)
        siblings = find_siblings(config, shapes, Inputs(*inputs))
        with file.with_suffix(".part").open("wb") as stream:
            siblings.write(stream)
        os.replace(stream.name, file)
        print(file.name, flush=True)
