"""What ``ckptguard learn`` writes, proposes and accepts, and what stays of it when it runs again."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
from contract_samples import decoder, without, write

from pytest_ckptguard.checkpoints.snapshots import take_snapshot
from pytest_ckptguard.cli import main
from pytest_ckptguard.validator import MalformedCheckpoint, validate

UP = "model.layers.{i}.mlp.up_proj.weight"
QUERY = "model.layers.{i}.self_attn.q_proj.weight"
CONTRACT = Path("contracts/parrot.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path / "models" / "parrot", *decoder())
    (tmp_path / "ckptguard.toml").write_text('checkpoints = "models/{family}"\nreferences = "references/{family}/*"\n')
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def learn(capsys):
    def run(*arguments, status=0):
        returned = main(["learn", "--no-transformers", *arguments])
        output = "".join(capsys.readouterr())
        assert returned == status, output
        return output

    return run


def stored():
    return json.loads(CONTRACT.read_text())["models"]["parrot"]


def edit(change):
    document = json.loads(CONTRACT.read_text())
    change(document["models"]["parrot"])
    CONTRACT.write_text(json.dumps(document))


def answer(config, shapes):
    shutil.rmtree("tried", ignore_errors=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return validate(write(Path("tried"), config, shapes), CONTRACT).status
    except MalformedCheckpoint:
        return "malformed"


def with_wrong(role):
    config, shapes = decoder()
    return config, shapes | {role.format(i=1): (3, 3)}


def add_reference(config, shapes):
    Path("references/parrot").mkdir(parents=True)
    Path("references/parrot/big.json").write_text(take_snapshot(str(write(Path("big"), config, shapes))).text)


def use_the_released_contract():
    CONTRACT.parent.mkdir()
    shutil.copy(Path(__file__).with_name("contract_version_1.json"), CONTRACT)


def test_a_guess_refuses_nothing_until_it_is_accepted(learn):
    config, shapes = decoder()
    damaged = [with_wrong(UP), (config, without(shapes, "model.norm")), (config | {"hidden_size": "x"}, shapes)]
    output = learn()
    assert "[1/1] parrot: wrote contracts/parrot.json, with 0 roles and " in output
    assert "ckptguard learn --accept parrot" in output
    assert f'\n          "{UP}": {{"shape": ["intermediate_size", "hidden_size"]}},\n' in CONTRACT.read_text()
    others = [*damaged, decoder(model_type="finch", architectures=["Finch"]), decoder()]
    assert {answer(*model) for model in others} == {"unchecked"}
    assert "no change to contracts/parrot.json" in learn()

    output = learn("--accept", "parrot")
    assert "with 7 roles (" in output
    assert "--accept" not in output
    assert [answer(*model) for model in damaged] == ["malformed"] * 3
    assert answer(*decoder(hidden=24, layers=3)) == "valid"


def test_what_was_accepted_stays_a_rule_and_counts_as_no_edit(learn):
    learn("--accept")
    accepted = CONTRACT.read_text()
    for arguments in ([], ["--accept"], []):
        output = learn(*arguments)
        assert "no change to" in output
        assert "kept your edit" not in output
    assert CONTRACT.read_text() == accepted


def test_proposals_may_be_edited_and_deleted_before_they_are_accepted(learn):
    def review(model):
        model["proposed"]["tensors"][QUERY]["shape"] = [None, "hidden_size"]
        del model["proposed"]["tensors"][UP]

    learn()
    edit(review)
    for arguments in ([], ["--accept"], []):
        learn(*arguments)
    assert stored()["tensors"][QUERY]["shape"] == [None, "hidden_size"]
    assert UP not in stored()["tensors"]
    assert "proposed" not in stored()


def test_accepting_leaves_a_rule_that_the_owner_wrote_meanwhile(learn):
    learn()
    edit(lambda model: model.update(tensors={UP: {"shape": [None, None]}}))
    assert f"kept your edit: parrot > tensors > {UP}" in learn("--accept")
    assert stored()["tensors"][UP] == {"shape": [None, None]}
    assert answer(*with_wrong(QUERY)) == "malformed"


def test_a_better_guess_is_proposed_beside_the_accepted_one(learn):
    learn("--accept")
    add_reference(*decoder(vocabulary=90, hidden=50, inner=70, heads=6, head_size=10))
    assert "accepted, though something else is proposed now" in learn()
    assert answer(*with_wrong(QUERY)) == "malformed"
    learn("--accept")
    assert stored()["tensors"][QUERY] == {"shape": ["num_attention_heads * head_dim", "hidden_size"]}


def test_an_accepted_guess_that_a_new_reference_belies_is_withdrawn(learn):
    learn("--accept")
    config, shapes = decoder(hidden=24, inner=50)
    shapes |= {UP.format(i=layer): (100, 24) for layer in range(2)}
    add_reference(config, shapes)
    assert "no longer accepted" in learn()
    assert answer(config, shapes) != "malformed"
    assert answer(*with_wrong("model.layers.{i}.input_layernorm.weight")) == "malformed"


def test_version_1_keeps_its_meaning_until_it_is_learned_again(learn):
    use_the_released_contract()
    assert "no change to" in learn("--accept")
    assert (answer(*decoder()), answer(*with_wrong(UP))) == ("valid", "malformed")
    assert "not proved, and so now only proposed" in learn()
    assert json.loads(CONTRACT.read_text())["version"] == 2
    assert answer(*with_wrong(UP)) == "unchecked"


def test_the_edits_of_version_1_stay_rules_when_its_guesses_become_proposals(learn):
    def change(model):
        model["tensors"][UP]["note"] = "reviewed"
        model["tensors"]["own.weight"] = {"required": False}
        model["counts"]["model.layers.{i}"] = "num_hidden_layers + 0"
        del model["tensors"]["model.norm.weight"]

    use_the_released_contract()
    edit(change)
    assert learn().count("kept your edit") == 4
    assert "no change to" in learn()
    config, shapes = decoder()
    assert answer(*with_wrong(UP)) == answer(config | {"num_hidden_layers": 1}, shapes) == "malformed"
    assert answer(*with_wrong(QUERY)) == "unchecked"
    learn("--accept")
    assert answer(*with_wrong(QUERY)) == "malformed"
    assert stored()["tensors"][UP]["note"] == "reviewed"
    assert stored()["fields"]["hidden_size"] == {"type": "size"}
    assert "own.weight" in stored()["tensors"]
    assert "model.norm.weight" not in stored()["tensors"]


def test_an_edit_stays_when_something_else_is_learned_and_both_are_shown(learn):
    learn("--accept")
    edit(lambda model: model["tensors"][QUERY].update(shape=[None, "hidden_size"]))
    add_reference(*decoder(vocabulary=90, hidden=50, inner=70, heads=6, head_size=10))
    output = learn()
    assert f"conflict: parrot > tensors > {QUERY}" in output
    assert 'learned now: {"shape": ["num_attention_heads * head_dim", "hidden_size"]}' in output
    learn("--accept")
    assert stored()["tensors"][QUERY]["shape"] == [None, "hidden_size"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [(["hidden_size"], "the new contract refuses models/parrot"), (["hiden_size"], "did you mean")],
)
@pytest.mark.parametrize("is_accepted", [False, True])
def test_an_edit_that_is_wrong_is_reported_and_not_overwritten(learn, shape, message, is_accepted):
    learn(*["--accept"] * is_accepted)
    edit(lambda model: model.get("proposed", model)["tensors"][UP].update(shape=shape))
    before = CONTRACT.read_bytes()
    assert message in learn(*["--accept"] * (not is_accepted), status=1)
    assert CONTRACT.read_bytes() == before


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_one_family_that_fails_does_not_stop_the_others(learn, jobs):
    (write(Path("models/broken"), *decoder()) / "model.safetensors").write_bytes(b"")
    assert "models/broken is not a valid checkpoint" in learn("--jobs", jobs, status=1)
    assert list(CONTRACT.parent.iterdir()) == [CONTRACT]
    assert learn("parot", status=2) == "ckptguard: error: there is no family 'parot'; the families are broken, parrot\n"


def test_a_contract_is_not_written_into_a_checkpoint(learn):
    Path("ckptguard.toml").write_text('checkpoints = "models/{family}"\ncontracts = "models/{family}/c.json"\n')
    assert "would be written over or into" in learn(status=1)
    assert not Path("models/parrot/c.json").exists()
