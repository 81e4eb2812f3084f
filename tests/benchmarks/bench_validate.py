"""`validate` with a contract beside safetensors.safe_open listing the shapes, and the cost of a snapshot.

    python tests/benchmarks/bench_validate.py [--runs N]

The model is a mixture of experts in sparse files, with 90,000 tensors in 160 shards, or a tenth of both. Each sample
is one call in a new process, timed after its imports. The three take turns, and the figures are medians.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors import safe_open

from pytest_ckptguard.checkpoints.snapshots import read_snapshot, take_snapshot
from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.validator import validate

EXPERTS = "model.layers.{i}.mlp.experts.{j}"
SIZES = {"hidden_size": 1024, "moe_intermediate_size": 288, "num_experts": 500}
ROLES = {
    "gate_proj": ("moe_intermediate_size", "hidden_size"),
    "up_proj": ("moe_intermediate_size", "hidden_size"),
    "down_proj": ("hidden_size", "moe_intermediate_size"),
}
CONTRACT = {
    "format": "ckptguard-contract",
    "version": 1,
    "models": {
        "moe": {
            "config": "config.json",
            "fields": {name: {"type": "size"} for name in (*SIZES, "num_hidden_layers")},
            "counts": {"model.layers.{i}": "num_hidden_layers", EXPERTS: "num_experts"},
            "tensors": {f"{EXPERTS}.{role}.weight": {"shape": shape} for role, shape in ROLES.items()},
        }
    },
}


def write_model(folder, layers, shard_count):
    shapes = {
        f"{EXPERTS.format(i=layer, j=expert)}.{role}.weight": [SIZES[axis] for axis in shape]
        for layer in range(layers)
        for expert in range(SIZES["num_experts"])
        for role, shape in ROLES.items()
    }
    names, weight_map = list(shapes), {}
    for number in range(shard_count):
        file = f"model-{number + 1:05d}-of-{shard_count:05d}.safetensors"
        header, position = {"__metadata__": {"format": "pt"}}, 0
        for name in sorted(names[number * len(names) // shard_count : (number + 1) * len(names) // shard_count]):
            end = position + 2 * shapes[name][0] * shapes[name][1]
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [position, end]}
            weight_map[name], position = file, end
        text = json.dumps(header, separators=(",", ":")).encode()
        SparseFile(len(text).to_bytes(8, "little") + text, 8 + len(text) + position).write(folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
    (folder / "config.json").write_text(json.dumps({**SIZES, "num_hidden_layers": layers}))
    return folder


def list_shapes(folder):
    shapes = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "numpy") as shard:
            for name in shard.keys():  # noqa: SIM118
                shapes[name] = shard.get_slice(name).get_shape()
    return shapes


def check(folder):
    info = validate(folder, folder.parent / "contract.json")
    if info.status != "valid" or info.unchecked:
        sys.exit(f"not checked: {info.unchecked[0]}")
    return info.tensors


def sample(action, folder):
    """The CPU seconds of one call, and the count of tensors that it saw."""
    command = [sys.executable, __file__, "--one", action.__name__, folder]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure_snapshot(model, scratch):
    (scratch / "snapshot.json").write_text(take_snapshot(str(model)).text)
    start = time.perf_counter()
    written = read_snapshot(scratch / "snapshot.json").write(scratch / "written")
    seconds = time.perf_counter() - start
    size = sum(file.stat().st_size for file in written.iterdir())
    disk = sum(file.stat().st_blocks * 512 for file in written.iterdir())
    print(
        f"\nThe snapshot of {size / 2e9:.1f} billion parameters has {(scratch / 'snapshot.json').stat().st_size} bytes."
    )
    print(f"It is read and written out in {seconds:.2f} s of wall time, and takes {disk / 1e6:.1f} MB of disk.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        start = time.process_time()
        tensors = {"list_shapes": list_shapes, "check": check}[options.one[0]](Path(options.one[1]))
        print(json.dumps([time.process_time() - start, len(tensors)]))
        return
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "contract.json").write_text(json.dumps(CONTRACT))
        large, small = write_model(scratch / "large", 60, 160), write_model(scratch / "small", 6, 16)
        rows = {"safe_open": (list_shapes, large), "validate": (check, large), "validate, a tenth": (check, small)}
        rounds = [{label: sample(*row) for label, row in rows.items()} for _ in range(options.runs)]
        cpu = {label: statistics.median(each[label][0] for each in rounds) for label in rows}
        for label in rows:
            print(f"{label:20}{rounds[0][label][1]:8,} tensors{cpu[label]:8.3f} CPU s")
        print(f"validate / safe_open: {cpu['validate'] / cpu['safe_open']:.2f} (aim 1.7)")
        print(f"ten times the tensors: {cpu['validate'] / cpu['validate, a tenth']:.1f} (aim 11)")
        measure_snapshot(small, scratch)


if __name__ == "__main__":
    main()
