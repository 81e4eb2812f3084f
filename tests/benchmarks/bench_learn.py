"""How long `ckptguard learn` takes on all cores, against one job or against another checkout of this package.

Each run learns the contracts of the same families from nothing, in a new process. Needs the extra `transformers`.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from timing import best_of, print_table, python

from pytest_ckptguard import Checkpoint

MODEL_TYPES = "bert deepseek_v2 falcon gemma gpt2 gpt_neox llama mamba mixtral opt phi3 qwen2 qwen3_moe roberta t5"


def learn(project, *arguments, **variables):
    shutil.rmtree(project / "contracts", ignore_errors=True)
    return python("-m", "pytest_ckptguard", "learn", *arguments, folder=project, **variables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument("--checkpoints", type=Path, help="a folder with one for each family; default: tiny models")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="the yardstick; default: one job")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        checkpoints = options.checkpoints or project / "checkpoints"
        for model_type in () if options.checkpoints else MODEL_TYPES.split():
            Checkpoint.from_transformers(model_type).write(checkpoints / model_type)
        (project / "ckptguard.toml").write_text(f"checkpoints = {json.dumps(str(checkpoints.resolve() / '{family}'))}")
        run = partial(learn, project, *options.families)
        other = {"other checkout": partial(run, PYTHONPATH=str(options.against.resolve()))} if options.against else {}
        commands = other | {"one job": partial(run, "--jobs=1"), "all cores": run}
        print_table("ckptguard learn", best_of(options.runs, commands))


if __name__ == "__main__":
    main()
