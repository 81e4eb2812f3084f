"""A project with two families and one loader, which is strict until a test takes a check out of it."""

from pytest_ckptguard import Checkpoint

EMBED, NORM = "embed.weight", "norm.weight"
GROW_EMBED = f"tensor-shape/grow-first:{EMBED}"
LOADER = """
    import json
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    def load(folder):
        try:
            config = json.loads((folder / "config.json").read_bytes())
            tensors = load_file(folder / "model.safetensors")
        except SafetensorError as error:
            raise ValueError(f"model.safetensors: {error}") from error
        shapes = {"embed.weight": (config["vocab_size"], size := config["hidden_size"]), "norm.weight": (size,)}
        for name, shape in shapes.items():
            if name not in tensors:
                raise ValueError(f"{name} is missing")
            check_shape(name, tensors[name].shape, shape)
        return {name: tensors[name] for name in shapes}

    def check_shape(name, actual, shape):
        if actual != shape: raise ValueError(f"{name} has the shape {actual}")
"""
SHAPE_CHECK = 'if actual != shape: raise ValueError(f"{name} has the shape {actual}")'
SHAPE_SITE = "src/zoo.py:19"
SETTINGS = "checkpoints = 'checkpoints/{family}'\n"


def create(project, marker="malformed_checkpoints(groups=['tensor-shape'])", settings="", families=("ant",), extra=()):
    project.write({"src/zoo.py": LOADER, "ckptguard.toml": SETTINGS + settings})
    write_test(project, marker)
    for family in families:
        tensors = {EMBED: (37, 16), NORM: (16,), **dict(extra)}
        Checkpoint.synthetic({"vocab_size": 37, "hidden_size": 16}, tensors).write(
            project.path / "checkpoints" / family
        )


def write_test(project, marker, body="return zoo.load(checkpoint)"):
    text = f"import pytest, zoo\n\n@pytest.mark.{marker}\ndef test_load(checkpoint):\n    {body}\n"
    project.write({"tests/test_zoo.py": text})


def check_shapes_with(project, statement):
    project.write({"src/zoo.py": LOADER.replace(SHAPE_CHECK, statement)})
