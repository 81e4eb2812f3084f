import json

import numpy as np
import pytest
from contract_samples import decoder, decoder_contract, info_of, learned_from, refusal, unchecked, without, write

from pytest_ckptguard.checkpoints.builders.samples import samples_of
from pytest_ckptguard.checkpoints.snapshots import take_snapshot
from pytest_ckptguard.cli import main
from pytest_ckptguard.learn.weaken import weaken
from pytest_ckptguard.validator import MalformedCheckpoint, validate

UP = "model.layers.{i}.mlp.up_proj.weight"


def mixer(width=12, state=5, depth=2, **options):
    """An architecture whose fields have names of their own."""
    shapes = {"table": (width, 2)}
    for block in range(depth):
        shapes |= {f"blocks.{block}.mix.weight": (width + 2 * state, width), f"blocks.{block}.norm.weight": (width,)}
    return {"width": width, "state": state, "depth": depth, **options}, shapes


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden": 24, "heads": 6, "groups": 1, "head_size": 10, "layers": 5},
        {"vocabulary": 1000, "inner": 64, "groups": 4, "tie_word_embeddings": True},
        {"attention_bias": False, "rope_theta": 5.0, "use_cache": False},
    ],
)
def test_one_checkpoint_whose_sizes_coincide_gives_a_contract_for_others(sizes):
    contract = learned_from(decoder(attention_bias=True)).document
    config, shapes = decoder(**sizes)
    assert unchecked(contract, config, shapes) == set()
    for name, shape in shapes.items():
        assert name in refusal(contract, config, {**shapes, name: (shape[0] + 1, *shape[1:])})
        assert name in refusal(contract, config, without(shapes, name))
    assert "is missing" in refusal(contract, {**config, "num_hidden_layers": 6}, shapes)


def test_a_size_that_the_sample_left_to_its_default_may_be_stated():
    config, shapes = decoder(groups=4)
    contract = learned_from((without(config, "head_dim", "num_key"), shapes)).document
    assert unchecked(contract, *decoder(hidden=18, groups=1, head_size=10)) == set()
    assert "does not hold" in refusal(
        contract, {**without(config, "head_dim", "num_key"), "num_attention_heads": 5}, shapes
    )


def test_a_size_with_no_plausible_formula_is_known_only_for_the_sizes_that_were_seen():
    learned = learned_from(mixer())
    assert learned.notes[0] == "shapes that are known only for the sizes that were seen: blocks.{i}.mix.weight"
    config, shapes = mixer()
    assert "(23, 12)" in refusal(learned.document, config, {**shapes, "blocks.1.mix.weight": (23, 12)})
    assert unchecked(learned.document, *mixer(width=20, depth=1)) == {"blocks.0.mix.weight"}


def test_a_reference_with_other_sizes_settles_the_formula():
    contract = learned_from(mixer(), mixer(width=100, state=17, depth=3)).document
    assert contract["models"]["model"]["tensors"]["blocks.{i}.mix.weight"] == {"shape": ["width + 2 * state", "width"]}
    assert unchecked(contract, *mixer(width=30, state=1, depth=4)) == set()


def test_an_adapter_is_held_to_its_rank_and_not_to_the_model_that_it_adapts():
    def adapter(rank, hidden):
        return {"r": rank}, {"h.0.q.lora_A.weight": (rank, hidden), "h.0.q.lora_B.weight": (hidden, rank)}

    contract = learned_from(adapter(2, 4)).document
    assert unchecked(contract, *adapter(16, 768)) == adapter(16, 768)[1].keys()
    assert "(r, any) is (8, any)" in refusal(contract, {"r": 8}, adapter(16, 768)[1])


def test_a_tied_reference_leaves_an_untied_head_needed():
    config, shapes = decoder()
    del config["architectures"]
    contract = learned_from((config, shapes), decoder(hidden=40, tie_word_embeddings=True)).document
    assert "lm_head.weight is missing" in refusal(contract, config, without(shapes, "lm_head"))


def test_a_default_that_a_valid_model_belies_is_dropped_before_any_shape():
    model = decoder_contract()["models"]["parrot"]
    config, shapes = decoder()
    [note] = weaken(model, samples_of("old", info_of(without(config, "intermediate"), shapes), None))
    assert "leaves intermediate_size to the default" in note
    assert model["fields"]["intermediate_size"] == {"type": "size"}
    assert model["tensors"] == decoder_contract()["models"]["parrot"]["tensors"]


def test_an_option_that_no_sample_varies_is_assumed_to_stay():
    learned = learned_from(mixer(gated=False))
    assert "fields that must keep a known value for any tensor to be checked: gated" in learned.notes
    assert unchecked(learned.document, mixer(gated=True)[0], {"table": (24, 2)}) == {None}


def test_a_check_that_a_reference_breaks_is_given_up_and_reported():
    config, shapes = decoder(hidden=40, inner=50, vocabulary=60, layer_types=["a", "a", "a"])
    learned = learned_from(decoder(layer_types=["a", "a"]), (config, shapes))
    assert any("is valid, so this is not checked" in note and "layer_types" in note for note in learned.notes)
    assert unchecked(learned.document, config, shapes) == set()


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path / "models" / "parrot", *decoder())
    (tmp_path / "ckptguard.toml").write_text('checkpoints = "models/{family}"\nreferences = "references/{family}/*"\n')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def learn(capsys, *arguments):
    status = main(["learn", "--no-transformers", *arguments])
    return status, "".join(capsys.readouterr())


def edit(project, change):
    path = project / "contracts" / "parrot.json"
    document = json.loads(path.read_text())
    change(document["models"]["parrot"])
    path.write_text(json.dumps(document))


def test_learn_writes_a_contract_and_then_leaves_it_alone(project, capsys):
    status, output = learn(capsys)
    assert status == 0
    assert "[1/1] parrot: wrote contracts/parrot.json, with 7 roles" in output
    assert "shapes with several possible formulas: model.layers.{i}.self_attn.q_proj.weight" in output
    text = (project / "contracts" / "parrot.json").read_text()
    assert f'\n        "{UP}": {{"shape": ["intermediate_size", "hidden_size"]}},\n' in text
    assert "no change to contracts/parrot.json" in learn(capsys)[1]


def test_learning_again_keeps_edits_and_shows_a_conflict(project, capsys):
    query = "model.layers.{i}.self_attn.q_proj.weight"

    def change(model):
        model["tensors"][UP]["note"] = "reviewed"
        model["tensors"][query]["shape"] = [None, "hidden_size"]
        model["tensors"]["own.weight"] = {"required": False}
        del model["tensors"]["model.norm.weight"]

    learn(capsys)
    edit(project, change)
    reference = write(project / "big", *decoder(vocabulary=90, hidden=50, inner=70, heads=6, head_size=10, mode="x"))
    (project / "references" / "parrot").mkdir(parents=True)
    (project / "references" / "parrot" / "big.json").write_text(take_snapshot(str(reference)))
    status, output = learn(capsys)
    assert status == 0
    assert output.count("kept your edit") == 3
    assert f"conflict: parrot > tensors > {query}" in output
    assert 'learned now: {"shape": ["num_attention_heads * head_dim", "hidden_size"]}' in output
    model = json.loads((project / "contracts" / "parrot.json").read_text())["models"]["parrot"]
    assert model["tensors"][query]["shape"] == [None, "hidden_size"]
    assert model["tensors"][UP]["note"] == "reviewed"
    assert "own.weight" in model["tensors"]
    assert "model.norm.weight" not in model["tensors"]
    assert model["assumes"]["mode"] == [None, "x"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [(["hidden_size"], "the new contract refuses models/parrot"), (["hiden_size"], "did you mean")],
)
def test_an_edit_that_is_wrong_is_reported_and_not_overwritten(project, capsys, shape, message):
    learn(capsys)
    edit(project, lambda model: model["tensors"][UP].update(shape=shape))
    before = (project / "contracts" / "parrot.json").read_bytes()
    status, output = learn(capsys)
    assert (status, (project / "contracts" / "parrot.json").read_bytes()) == (1, before)
    assert message in output


def test_one_family_that_fails_does_not_stop_the_others(project, capsys):
    (write(project / "models" / "broken", *decoder()) / "model.safetensors").write_bytes(b"")
    status, output = learn(capsys)
    assert status == 1
    assert "models/broken is not a valid checkpoint" in output
    assert [path.name for path in (project / "contracts").iterdir()] == ["parrot.json"]
    assert learn(capsys, "parot") == (
        2,
        "ckptguard: error: there is no family 'parot'; the families are broken, parrot\n",
    )


def write_gguf(path, hidden=32, layers=2, tokens=11, has_head=True, rows=None):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "parrot")
    writer.add_embedding_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(4)
    writer.add_feed_forward_length(48)
    writer.add_token_list([f"t{number}" for number in range(tokens)])
    shapes = {
        "token_embd.weight": (rows or tokens, hidden),
        **({"output.weight": (tokens, hidden)} if has_head else {}),
    }
    for layer in range(layers):
        shapes |= {f"blk.{layer}.attn_k.weight": (hidden, hidden), f"blk.{layer}.ffn_up.weight": (48, hidden)}
    for name, shape in shapes.items():
        writer.add_tensor(name, np.random.default_rng(len(name)).random(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_file_gives_a_contract_in_the_names_of_its_metadata(project, capsys):
    write_gguf(project / "parrot.gguf")
    (project / "ckptguard.toml").write_text('checkpoints = "{family}.gguf"\n')
    assert learn(capsys)[0] == 0
    contract = project / "contracts" / "parrot.json"
    assert (
        validate(write_gguf(project / "a.gguf", hidden=64, layers=3, tokens=20, has_head=False), contract).unchecked
        == []
    )
    with pytest.raises(MalformedCheckpoint, match=r"\(len\(tokenizer.ggml.tokens\), embedding_length\) is \(11, 32\)"):
        validate(write_gguf(project / "b.gguf", rows=12), contract)
