"""Fuzz one of the validator's parsers with atheris. Any error but MalformedCheckpoint is a finding.

    python tests/validator/fuzz_parsers.py {safetensors,index,ftw,gguf,pytorch,onnx,config,other} [libFuzzer's options]

It runs for ten minutes, unless -max_total_time says otherwise, and writes a failing input to the working folder.
"""

import random
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))
with atheris.instrument_imports(include=["pytest_ckptguard.validator"]):
    import pytest_ckptguard.validator  # noqa: F401

from fuzz_targets import TARGETS, outcome, with_odd_json

DEFAULTS = ("-max_total_time=600", "-timeout=60", "-rss_limit_mb=1024", "-max_len=16384", "-print_final_stats=1")


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    changed = with_odd_json(data[1:], chance) if chance.random() < 0.5 else None
    return (data[:1] + changed if changed else atheris.Mutate(data, max_size))[:max_size]


def main(target, *options):
    # libFuzzer ends the process itself, so this folder stays.
    scratch = Path(tempfile.mkdtemp(prefix="ckptguard-fuzz-"))
    folder, corpus = scratch / "checkpoint", scratch / "corpus"
    folder.mkdir()
    corpus.mkdir()
    files = TARGETS[target](folder)
    # An input's first byte chooses the file, and whether to be strict.
    for choice in range(2 * len(files)):
        (corpus / str(choice)).write_bytes(bytes([choice]) + files[choice // 2].read_bytes())

    def try_input(data):
        if data:
            outcome(folder, files[data[0] // 2 % len(files)], data[1:], strict=bool(data[0] % 2))

    warnings.simplefilter("error")
    atheris.Setup([sys.argv[0], *DEFAULTS, *options, str(corpus)], try_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
