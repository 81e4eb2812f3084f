"""What the project's own ``builder`` proves, for configs with keys that the sample never had."""

import dataclasses
import json
import sys
import types

import numpy as np
import pytest
from contract_samples import answer, learned_from, refusal, unchecked, without, write

from pytest_ckptguard.checkpoints.builders.project_builder import ProjectBuilder
from pytest_ckptguard.cli import main

SAMPLE = {"width": 16, "state": 16, "depth": 2, "num_tokens": 16, "mixer": "plain"}
OTHERS = [
    {},
    {"width": 40, "state": 7, "depth": 5, "num_tokens": 3},
    {"expand": 3, "bias": False},
    {"mixer": "gated", "state": 9},
]


def shapes_for(config):
    width, inner = config["width"], config.get("expand", 2) * config["width"]
    shapes = {"table": (config["num_tokens"], width)}
    for block in range(config["depth"]):
        shapes[f"blocks.{block}.mix.weight"] = [inner + 2 * config["state"], width]
        if config.get("bias", True):
            shapes[f"blocks.{block}.mix.bias"] = (inner,)
        if config["mixer"] == "gated":
            shapes[f"blocks.{block}.gate.weight"] = (config["state"], width)
    return {name: tuple(shape) for name, shape in shapes.items()}


@dataclasses.dataclass
class Arguments:
    width: int
    state: int
    depth: int
    num_tokens: int
    mixer: str
    expand: int = 2
    bias: bool = True


def arrays_by_dataclass(config):
    return {name: np.empty(shape) for name, shape in shapes_for(vars(Arguments(**config))).items()}


class ModelWithAnyKeywords:
    def __init__(self, config):
        self.config = types.SimpleNamespace(**{"expand": 2, "bias": True, **config})

    def parameters(self):
        return shapes_for(vars(self.config))


def torch_module(config):
    torch = pytest.importorskip("torch")
    model = torch.nn.Module()
    for name, shape in shapes_for(config).items():
        *path, last = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(last, torch.nn.Parameter(torch.empty(shape)))
    torch.linspace(0, 1, 2)[0].item()  # which the meta device cannot do
    return model


@pytest.mark.parametrize("function", [shapes_for, arrays_by_dataclass, torch_module])
def test_a_builder_proves_the_models_of_other_configs(function):
    if function is torch_module:
        pytest.importorskip("torch")
    contract = learned_from((SAMPLE, shapes_for(SAMPLE)), builder=ProjectBuilder("own", function)).document
    assert "proposed" not in contract["models"]["model"]
    for config in (SAMPLE | changes for changes in OTHERS):
        shapes = shapes_for(config)
        assert unchecked(contract, config, shapes) == set()
        for name, shape in shapes.items():
            assert name in refusal(contract, config, shapes | {name: (shape[0] + 1, *shape[1:])})
            assert name in refusal(contract, config, {other: shapes[other] for other in shapes if other != name})


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_rule_of_usual_names_is_proved_only_if_the_builder_insists_on_it(is_strict):
    def build(config):
        if is_strict and config["hidden_size"] % config["num_heads"]:
            raise ValueError
        return {"w": (config["hidden_size"],)}

    config = {"hidden_size": 8, "num_heads": 2}
    contract = learned_from((config, build(config)), builder=ProjectBuilder("own", build)).document
    assert contract["models"]["model"].get("rules", []) == ["hidden_size % num_heads == 0"] * is_strict


@pytest.mark.parametrize(
    ("more", "larger"),
    [
        (lambda c: {"padded": (-(-c["num_tokens"] // 512) * 512,)}, {"num_tokens": 50257}),
        (lambda c: {"capped": (min(c["width"], 512),)}, {"width": 768}),
        (lambda c: {f"blocks.{n}.sixth": (c["width"],) for n in range(5, c["depth"], 6)}, {"depth": 6}),
        (lambda c: {f"blocks.{n}.early": (c["width"],) for n in range(min(12, c["depth"]))}, {"depth": 24}),
    ],
)
def test_what_shows_only_in_a_large_model_is_not_refused(more, larger):
    def build(config):
        return shapes_for(config) | more(config)

    contract = learned_from((SAMPLE, build(SAMPLE)), builder=ProjectBuilder("own", build)).document
    assert not answer(contract, SAMPLE | larger, build(SAMPLE | larger)).startswith("malformed")


def test_a_key_that_only_the_models_config_shows_is_found():
    builder = ProjectBuilder("own", ModelWithAnyKeywords)
    contract = learned_from((SAMPLE, shapes_for(SAMPLE)), builder=builder).document
    config = SAMPLE | {"expand": 3, "bias": False}
    assert unchecked(contract, config, shapes_for(config)) == set()
    assert "expand" in refusal(contract, config | {"expand": 4}, shapes_for(config))


def test_a_key_that_no_formula_can_use_is_assumed_to_stay():
    def build(config):
        return {"w": (config["width"], config["k"] + config["cls_token"])}

    config = {"width": 8, "k": 3, "cls_token": True}
    contract = learned_from((config, build(config)), builder=ProjectBuilder("own", build)).document
    assert "(8, 5)" in refusal(contract, config, {"w": (8, 5)})
    for other in (config | {"k": 5}, config | {"cls_token": False}):
        assert unchecked(contract, other, build(other)) == {None}


@pytest.fixture
def learn(tmp_path, monkeypatch, capsys):
    """Run the command in a project whose family ``own`` has this builder."""

    def run(source, setting="zoo_builders:build"):
        (tmp_path / "src" / "zoo_builders.py").write_text(source)
        settings = f'checkpoints = "models/{{family}}"\nper-family.own.builder = "{setting}"\n'
        (tmp_path / "ckptguard.toml").write_text(settings)
        return main(["learn"]), "".join(capsys.readouterr())

    (tmp_path / "src").mkdir()
    for family in ("own", "other"):
        write(tmp_path / "models" / family, {"width": 6}, {"w": (6, 12)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield run
    sys.modules.pop("zoo_builders", None)


def test_the_setting_names_the_builder_of_one_family(learn, tmp_path):
    status, output = learn(
        "def build(config):\n    print('noise')\n    return {'w': [config['width'], 2 * config['width']]}"
    )
    own, other = (json.loads((tmp_path / f"contracts/{name}.json").read_text())["models"] for name in ("own", "other"))
    assert (status, "noise" in output) == (0, False)
    assert own["model"]["tensors"] == {"w": {"shape": ["width", "2 * width"]}}
    assert without(other["model"], "config").keys() == {"proposed"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "cannot be imported: ModuleNotFoundError"),
        ("build = 1", "is not a function"),
        ("def build(config): return config['depth']", "fails for the config of models/own: KeyError: 'depth'"),
        ("def build(config): pass", "it returned None, which is neither a model nor a mapping"),
        ("def build(config): return {'v': (1,)}", "gives no name that models/own has"),
        ("def build(config): return {'w': (config['width'], 5)}", "w has the shape (6, 12)"),
    ],
)
def test_a_builder_that_does_not_work_is_named_and_gives_no_weaker_contract(learn, tmp_path, source, message):
    status, output = learn(source)
    assert (status, (tmp_path / "contracts/own.json").exists()) == (1, False)
    assert message in output


def test_the_setting_must_name_a_module_and_a_function(learn):
    status, output = learn("", setting="zoo_builders.build")
    assert status == 2
    assert "'per-family.own.builder' must be MODULE:FUNCTION" in output
