"""The conventions of GGUF and of PEFT hold with no proposal accepted, and for models of any size."""

import pytest
from contract_samples import learned_from, refusal, unchecked, without

from pytest_ckptguard.checkpoints.builders.samples import read_samples
from pytest_ckptguard.learn.family import Learner
from pytest_ckptguard.validator import MalformedCheckpoint, validate


def llama(width=32, blocks=2, tokens=11, groups=4, experts=0, **keys):
    """The metadata and the shapes. By default many sizes are equal, so that the sample alone cannot tell them apart."""
    metadata = {"embedding_length": width, "block_count": blocks, "feed_forward_length": 48, "attention.head_count": 4}
    metadata |= {"attention.head_count_kv": groups} | ({"expert_count": experts} if experts else {}) | keys
    head = keys.get("attention.key_length", width // 4)
    shapes = {"token_embd.weight": (tokens, width), "output_norm.weight": (width,), "output.weight": (tokens, width)}
    each = {"attn_q": (4 * head, width), "attn_k": (groups * head, width), "attn_norm": (width,), "own": (width, 5)}
    each |= {"ffn_up_exps": (experts, 48, width)} if experts else {"ffn_up": (48, width), "ffn_gate": (48, width)}
    for block in range(blocks):
        shapes |= {f"blk.{block}.{module}.weight": shape for module, shape in each.items()}
    return metadata, shapes


@pytest.fixture
def gguf_file(tmp_path):
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")

    def write(metadata, shapes, tokens=None):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "parrot")
        for key, value in metadata.items():
            (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"parrot.{key}", value)
        writer.add_token_list([f"t{number}" for number in range(tokens or shapes["token_embd.weight"][0])])
        for name, shape in shapes.items():
            writer.add_tensor(name, numpy.zeros(shape, numpy.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "model.gguf"

    return write


@pytest.fixture
def contract(gguf_file):
    return Learner().learn(read_samples(gguf_file(*llama()), "a sample")[1]).document


@pytest.mark.filterwarnings("ignore::pytest_ckptguard.validator.UncheckedWarning")
@pytest.mark.parametrize(
    "sizes", [{}, {"width": 64, "blocks": 3, "tokens": 20, "groups": 1}, {"attention.key_length": 24}, {"experts": 3}]
)
def test_gguf_holds_the_standard_names_to_the_standard_shapes(gguf_file, contract, sizes):
    metadata, shapes = llama(**sizes)
    assert validate(gguf_file(metadata, without(shapes, "output.weight")), contract).weights
    for name in ("blk.1.attn_q.weight", "blk.1.attn_k.weight", "blk.1.attn_norm.weight", "output_norm.weight"):
        for damaged in (without(shapes, name), shapes | {name: (shapes[name][0] + 1, *shapes[name][1:])}):
            with pytest.raises(MalformedCheckpoint, match=name):
                validate(gguf_file(metadata, damaged), contract)
    with pytest.raises(MalformedCheckpoint, match="block_count"):
        validate(gguf_file(metadata | {"block_count": 5}, shapes), contract)
    with pytest.raises(MalformedCheckpoint, match=r"len\(tokenizer.ggml.tokens\)"):
        validate(gguf_file(metadata, shapes, tokens=5), contract)


@pytest.mark.parametrize("module", ["attn_norm", "ffn_gate"])
def test_gguf_is_unchecked_where_every_block_lacks_a_tensor(gguf_file, contract, module):
    metadata, shapes = llama()
    with pytest.warns(UserWarning, match="no block has such a tensor"):
        validate(gguf_file(metadata, {name: shapes[name] for name in shapes if module not in name}), contract)
    assert validate(gguf_file(*llama(experts=3)), contract).status == "valid"


@pytest.mark.filterwarnings("ignore::pytest_ckptguard.validator.UncheckedWarning")
def test_gguf_refuses_nothing_that_its_conventions_leave_open(gguf_file, contract):
    metadata, shapes = llama()
    models = [
        (metadata, shapes | {"blk.0.own.weight": (1, 1)}),
        (metadata | {"attention.head_count": [4, 0]}, without(shapes, "blk.1.attn_q", "blk.1.attn_k")),
    ]
    assert [validate(gguf_file(*model), contract).status for model in models] == ["unchecked"] * 2


def lora(rank=2, hidden=4, layers=(0, 1), **options):
    shapes = {}
    for layer in layers:
        shapes |= {f"h.{layer}.q.lora_A.weight": (rank, hidden), f"h.{layer}.q.lora_B.weight": (hidden, rank)}
    return {"peft_type": "LORA", "r": rank, **options}, shapes


def test_a_lora_is_held_to_its_rank_and_its_pairs_and_not_to_the_model_that_it_adapts():
    contract = learned_from(lora()).document
    assert None not in unchecked(contract, *lora(rank=16, hidden=768, layers=range(3), lora_alpha=32))
    config, shapes = lora(rank=16, hidden=768, layers=(1, 5))
    assert unchecked(contract, config, shapes) >= shapes.keys()
    assert "(r, any) is (8, any)" in refusal(contract, config | {"r": 8}, shapes)
    for name in shapes:
        assert f"{name} is missing" in refusal(contract, config, without(shapes, name))
    assert None in unchecked(contract, config | {"r": 8, "rank_pattern": {"q": 16}}, shapes)
    other = {"h.1.o.lora_A.weight": (16, 768), "h.1.o.lora_B.weight": (768, 16)}
    config, shapes = lora(rank=16, hidden=768)
    assert None not in unchecked(contract, config, shapes | other)
    assert "o.lora_B.weight has the shape" in refusal(
        contract, config, shapes | other | {"h.1.o.lora_B.weight": (768, 7)}
    )
    assert "o.lora_B.weight is missing" in refusal(contract, config, shapes | without(other, "h.1.o.lora_B"))
