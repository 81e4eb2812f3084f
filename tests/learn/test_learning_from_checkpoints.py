import copy

import pytest
from contract_samples import decoder, info_of, learned_from, refusal, unchecked, without

from pytest_ckptguard.checkpoints.builders.samples import samples_of
from pytest_ckptguard.learn.edits import accept
from pytest_ckptguard.learn.from_samples import learn_samples
from pytest_ckptguard.learn.weaken import weaken

UP = "model.layers.{i}.mlp.up_proj.weight"


def guessed_from(*models):
    """The contract that the models alone suggest, with its proposals accepted."""
    return accept(learned_from(*models).document).document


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
    contract = guessed_from(decoder(attention_bias=True))
    config, shapes = decoder(**sizes)
    assert unchecked(contract, config, shapes) == set()
    for name, shape in shapes.items():
        assert name in refusal(contract, config, {**shapes, name: (shape[0] + 1, *shape[1:])})
        assert name in refusal(contract, config, without(shapes, name))
    assert "is missing" in refusal(contract, {**config, "num_hidden_layers": 6}, shapes)


def test_a_size_that_the_sample_left_to_its_default_may_be_stated():
    config, shapes = decoder(groups=4)
    contract = guessed_from((without(config, "head_dim", "num_key"), shapes))
    assert unchecked(contract, *decoder(hidden=18, groups=1, head_size=10)) == set()
    assert "does not hold" in refusal(
        contract, {**without(config, "head_dim", "num_key"), "num_attention_heads": 5}, shapes
    )


def test_a_size_with_no_plausible_formula_is_known_only_for_the_sizes_that_were_seen():
    learned = learned_from(mixer())
    assert learned.notes[0] == "shapes that are known only for the sizes that were seen: blocks.{i}.mix.weight"
    config, shapes = mixer()
    assert "(23, 12)" in refusal(accept(learned.document).document, config, {**shapes, "blocks.1.mix.weight": (23, 12)})
    assert unchecked(accept(learned.document).document, *mixer(width=20, depth=1)) == {"blocks.0.mix.weight", None}


def test_a_reference_with_other_sizes_settles_the_formula():
    contract = guessed_from(mixer(), mixer(width=100, state=17, depth=3))
    assert contract["models"]["model"]["tensors"]["blocks.{i}.mix.weight"] == {"shape": ["width + 2 * state", "width"]}
    assert unchecked(contract, *mixer(width=30, state=1, depth=4)) == set()


def test_an_adapter_is_held_to_its_rank_and_not_to_the_model_that_it_adapts():
    def adapter(rank, hidden):
        return {"r": rank}, {"h.0.q.lora_A.weight": (rank, hidden), "h.0.q.lora_B.weight": (hidden, rank)}

    contract = guessed_from(adapter(2, 4))
    assert unchecked(contract, *adapter(16, 768)) == adapter(16, 768)[1].keys()
    assert "(r, any) is (8, any)" in refusal(contract, {"r": 8}, adapter(16, 768)[1])


def test_a_tied_reference_leaves_an_untied_head_needed():
    config, shapes = decoder()
    del config["architectures"]
    contract = guessed_from((config, shapes), decoder(hidden=40, tie_word_embeddings=True))
    assert "lm_head.weight is missing" in refusal(contract, config, without(shapes, "lm_head"))


def test_a_default_that_a_valid_model_belies_is_dropped_before_any_shape():
    config, shapes = decoder()
    model = learn_samples(samples_of("new", info_of(config, shapes), None))
    model.fields["intermediate_size"].default = "4 * hidden_size"
    tensors = copy.deepcopy(model.tensors)
    [note] = weaken(model, samples_of("old", info_of(without(config, "intermediate"), shapes), None))
    assert "leaves intermediate_size to the default" in note
    assert (model.fields["intermediate_size"].default, model.tensors) == (None, tensors)


def test_an_option_that_no_sample_varies_is_assumed_to_stay():
    learned = learned_from(mixer(gated=False))
    assert "fields that must keep a known value for any tensor to be checked: gated" in learned.notes
    assert unchecked(accept(learned.document).document, mixer(gated=True)[0], {"table": (24, 2)}) == {None}


def test_a_check_that_a_reference_breaks_is_given_up_and_reported():
    config, shapes = decoder(hidden=40, inner=50, vocabulary=60, layer_types=["a", "a", "a"])
    learned = learned_from(decoder(layer_types=["a", "a"]), (config, shapes))
    assert any("is valid, so this is not checked" in note and "layer_types" in note for note in learned.notes)
    assert unchecked(accept(learned.document).document, config, shapes) == set()
