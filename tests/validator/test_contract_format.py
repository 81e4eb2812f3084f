import json
import random
from pathlib import Path

import pytest
from contract_samples import decoder, decoder_contract, info_of, unchecked, write

from pytest_ckptguard.validator import ContractError, MalformedCheckpoint, UnknownWord, read_contract, validate
from pytest_ckptguard.validator.contract import check_contract
from pytest_ckptguard.validator.formula import UNKNOWN, FormulaError, parse_formula

VALUES = {"a": 12, "b": 5, "none": None, "flag": True, "kinds": ["x", UNKNOWN], "part.size": 3, "ratio": 2.5}
UP = ("tensors", "model.layers.{i}.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 * a + b - 1", 28),
        ("a // b + a % b", 4),
        ("a / part.size", 4),
        ("a / b", UNKNOWN),
        ("a // (b - 5)", UNKNOWN),
        ("none * 2", UNKNOWN),
        ("kinds * 1000000000000", UNKNOWN),
        ("int(b * ratio) + max(a, b) + len(kinds)", 26),
        ("a if none is None else b", 12),
        ("a if unknown else b", UNKNOWN),
        ("flag or unknown", True),
        ("not flag and unknown", False),
        ("flag and unknown", UNKNOWN),
        ("kinds[0] in ['x', 'y']", True),
        ("kinds[1] != 'x'", UNKNOWN),
        ("kinds[2]", UNKNOWN),
        ("'y' not in kinds", UNKNOWN),
        ("flag == true", True),
    ],
)
def test_a_formula_has_a_value_or_is_unknown(text, value):
    assert parse_formula(text).evaluate(VALUES.__getitem__) == value


@pytest.mark.parametrize(
    "text",
    [
        "open('x')",
        "a.b()",
        "(1).real",
        "9 ** 9",
        "[x for x in a]",
        "lambda: 1",
        "1 < a < 3",
        "a b",
        "",
        "-" * 500 + "1",
    ],
)
def test_anything_else_is_no_formula(text):
    with pytest.raises(FormulaError):
        parse_formula(text)


def edited(place, key, value):
    contract = decoder_contract()
    entry = contract["models"]["parrot"]
    for step in place:
        entry = entry[step]
    entry[key] = value
    return contract


@pytest.mark.parametrize(
    ("place", "key", "value", "message"),
    [
        (UP, "shape", ["intermediate_sise"], r"up_proj.weight > shape uses intermediate_sise.*mean intermediate_size"),
        (UP, "shape", ["2 x hidden_size"], "up_proj.weight > shape is wrong: '2 x hidden_size' is not a formula"),
        (UP, "shape", "hidden_size", "shape must be a list"),
        (UP, "shape", [True], "shape has true, which is no size"),
        (UP, "shape", ["j"], "uses j, which is no field"),
        (UP, "requried", False, r"requried is not a key here; did you mean required\?"),
        (UP, "required", "false", "required must be true or false"),
        (("tensors",), "h.{n}.weight", {}, r"h.\{n\}.weight must write its numbers as \{i\}"),
        (("counts",), "model.layer.{i}", 2, r"begins the name of no tensor; did you mean model.layers.\{i\}"),
        (("fields", "vocab_size"), "type", "int", "vocab_size > type must be one of size, number"),
        (("fields", "hidden_size"), "default", "head_dim", "defaults that need each other"),
        ((), "rules", "a", "parrot > rules must be a list"),
    ],
)
def test_a_mistyped_contract_names_the_place(tmp_path, place, key, value, message):
    (tmp_path / "c.json").write_text(json.dumps(edited(place, key, value)))
    with pytest.raises(ContractError, match=rf"c\.json: models > .*{message}"):
        read_contract(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such contract; `ckptguard learn` writes one"),
        ('{"format": "ckptguard-contract",}', "not valid JSON: .*line 1"),
        ('{"format": "ckptguard-contract", "version": 1, "version": 1}', '"version" is there twice'),
        ('{"format": "ckptguard-contract", "version": 3, "new": 1}', "version is 3.*upgrade"),
        ('{"format": "ckptguard-contract", "version": 1}', "at least one model"),
        ('{"model_type": "parrot"}', "this is not a contract"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["absent", "comma", "repeated-key", "newer", "no-model", "a-config", "deep"],
)
def test_a_damaged_contract_is_not_blamed_on_the_checkpoint(tmp_path, text, message):
    if text:
        (tmp_path / "c.json").write_text(text)
    with pytest.raises(ContractError, match=message) as caught:
        validate(tmp_path / "no-checkpoint", tmp_path / "c.json")
    assert not isinstance(caught.value, ValueError)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_contract_is_a_path_or_what_was_read_from_one(tmp_path, encoding):
    config, shapes = decoder()
    folder = write(tmp_path / "model", {**config, "vocab_size": 38}, shapes)
    path = tmp_path / "c.json"
    path.write_text(json.dumps(decoder_contract(), indent=1), encoding, newline="\r\n")
    for contract in (path, str(path), read_contract(path), decoder_contract()):
        with pytest.raises(MalformedCheckpoint, match="vocab_size"):
            validate(folder, contract)


def test_any_json_in_a_contract_or_a_config_gives_a_result_or_one_of_the_two_errors():
    rng = random.Random(0)
    odd = [
        None,
        True,
        -1,
        0,
        10**30,
        0.5,
        float("nan"),
        float("inf"),
        "",
        "i",
        "head_dim",
        [],
        [[]],
        [None],
        {},
        {"a": 1},
    ]
    outcomes = set()
    for _ in range(1500):
        contract, (config, shapes) = decoder_contract(), decoder(layer_types=["full"] * 2, attention_bias=True)
        target = rng.choice([contract["models"]["parrot"], config])
        key = rng.choice(list(target))
        while isinstance(target[key], dict) and target[key] and rng.random() < 0.8:
            target = target[key]
            key = rng.choice(list(target))
        target[key] = rng.choice(odd)
        try:
            check_contract(info_of(config, shapes), contract)
            outcomes.add(None)
        except (ContractError, MalformedCheckpoint) as error:
            outcomes.add(type(error))
    assert outcomes == {None, ContractError, MalformedCheckpoint, UnknownWord}


def test_the_example_in_the_manual_is_a_contract():
    manual = (Path(__file__).parents[2] / "docs" / "contracts.md").read_text("utf-8")
    contract = json.loads(manual.partition("```json")[2].partition("```")[0])
    config = {"model_type": "decoder", "n_embd": 6, "heads": 2, "layers": 1}
    assert unchecked(contract, config, {"layers.0.up.weight": (24, 6)}) == set()
