"""The forms and token faults of a GGUF model, against loaders that are built on the gguf package."""

import numpy as np
import pytest
from case_runner import cases_of, copy_of
from engine_runs import verdicts

from pytest_ckptguard.formats.gguf.rules import LENIENT_FORMS

gguf = pytest.importorskip("gguf")


def write_model(folder, has_head=True):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_embedding_length(16)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_rope_dimension_count(4)
    writer.add_vocab_size(5)
    writer.add_token_list(list("abcde"))
    writer.add_token_scores([0.0] * 5)
    writer.add_eos_token_id(2)
    shapes = {"token_embd": (5, 16), "output_norm": (16,), "blk.0.attn_k": (8, 16), "blk.1.attn_k": (8, 16)}
    random = np.random.default_rng(0)
    for name, shape in (shapes | ({"output": (5, 16)} if has_head else {})).items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return folder / "model.gguf"


def values_of(tensor):
    return np.array(gguf.dequantize(tensor.data, tensor.tensor_type))


def loader(bug=None):
    def refuse_if(is_wrong, subject):
        if is_wrong:
            raise ValueError(subject)

    def load(path):
        path = path.resolve() if bug == "resolves links" else path
        first = gguf.GGUFReader(path)
        keys = {name: field.contents() for name, field in first.fields.items()}
        more = range(2, 1 + keys.get("split.count", 1)) if bug != "reads one part" else ()
        readers = [first, *(gguf.GGUFReader(path.with_name(path.name.replace("00001", f"{n:05d}"))) for n in more)]
        tensors = {tensor.name: values_of(tensor) for reader in readers for tensor in reader.tensors}
        if "token_embd.weight" in tensors:
            embedding = tensors["token_embd.weight"]
            tensors.setdefault("output.weight", np.zeros_like(embedding) if bug == "leaves the head" else embedding)
        refuse_if(bug == "demands uint32" and first.fields["llama.block_count"].types[0].name != "UINT32", "type")
        refuse_if(bug == "demands one count" and isinstance(keys["llama.attention.head_count"], list), "heads")
        refuse_if(bug == "demands known names" and "rope_freqs.weight" in tensors, "rope_freqs")
        tokens = len(keys["tokenizer.ggml.tokens"])
        refuse_if(bug != "trusts the scores" and len(keys["tokenizer.ggml.scores"]) != tokens, "scores")
        refuse_if(bug != "trusts the ids" and keys["tokenizer.ggml.eos_token_id"] >= tokens, "eos_token_id")
        refuse_if(bug != "trusts the tokens" and tokens != keys["llama.vocab_size"], "tokens")
        return tensors

    return load


@pytest.mark.parametrize(
    ("case", "bug", "verdict"),
    [
        ("forms/gguf-parts:two", "reads one part", "changed"),
        ("forms/gguf-parts:metadata-first", "reads one part", "changed"),
        ("forms/gguf-tie:head-omitted", "leaves the head", "changed"),
        ("forms/gguf-parts:linked", "resolves links", "changed"),
        ("forms/rope-factors", "demands known names", "declined"),
        ("forms/wide-counts", "demands uint32", "declined"),
        ("forms/per-layer-counts", "demands one count", "declined"),
        ("tokens/list-short:tokenizer.ggml.scores", "trusts the scores", "accepted"),
        ("tokens/id-past-vocabulary:tokenizer.ggml.eos_token_id", "trusts the ids", "accepted"),
        ("tokens/tokenizer-past-vocabulary:tokenizer.ggml.tokens", "trusts the tokens", "accepted"),
    ],
)
def test_a_case_catches_its_bug(tmp_path, case, bug, verdict):
    found = verdicts(tmp_path, loader(bug), case.partition("/")[0], [case], valid=write_model(tmp_path))
    if (case[-6:], found[case].verdict) == ("linked", "skipped"):
        pytest.skip("symbolic links cannot be made here")
    assert found[case].verdict == verdict


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize(("group", "expected"), [("forms", "loaded"), ("tokens", "rejected")])
def test_a_right_loader_is_not_accused(tmp_path, group, expected, has_head):
    found = verdicts(tmp_path, loader(), group, valid=write_model(tmp_path, has_head))
    assert len(found) >= 3
    found.pop("forms/alignment-24:model.gguf", None)  # newer versions of the package demand a power of two
    others = {case: judgement.verdict for case, judgement in found.items() if judgement.verdict != expected}
    assert others in ({}, {"forms/gguf-parts:linked": "skipped"})


def test_what_both_reference_readers_take_is_no_case(tmp_path):
    copy = copy_of(write_model(tmp_path), tmp_path)
    live = cases_of(copy, "header", "config")
    assert [case for case in live if "count-low:" in case or "vocab_size" in case] == [
        "header/key-count-low:model.gguf"
    ]


def test_what_only_the_specification_forbids_is_the_same_model_to_the_gguf_package(tmp_path):
    (tmp_path / "work").mkdir()
    only = [f"forms/{rule.name}" for rule in LENIENT_FORMS]
    found = verdicts(tmp_path / "work", loader(), "forms", only, valid=write_model(tmp_path))
    assert [judgement.verdict for judgement in found.values()] == ["loaded"] * 5  # this model is not quantised
