import ml_dtypes
import numpy as np
import pytest
from case_runner import cases_of, copy_of, outcome, synthetic
from engine_runs import verdicts
from reference_loader import small_model

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.model.tensor_names import place_of, spoken_names
from pytest_ckptguard.checkpoints.model.ties import find_ties
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.formats.tensor import Tensor

TENSOR_GROUPS = ("tensor-shape", "tensor-missing", "tensor-dtype", "tensor-values")
TABLE = np.arange(37 * 16, dtype=np.float32).reshape(37, 16)


def targets(copy, *groups, **options):
    return {case.target for case in cases_of(copy, *groups, **options).values()}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("model.layers.11.mlp.experts.3.w1.weight", "model.layers.*.mlp.experts.*.w1.weight"),
        ("h.0.ln_1.weight", "h.*.ln_1.weight"),
        ("layer.1.ff.layer_2.bias", "layer.*.ff.layer_2.bias"),
        ("encoder.block.5.layer.1.layer_norm.weight", "encoder.block.*.layer.1.layer_norm.weight"),
        ("layers.4.weight", "layers.*.weight"),
        ("projector.2.weight", "projector.2.weight"),
        ("blocks.1.mlp.2.weight", "blocks.*.mlp.2.weight"),
        ("params/layers_7/kernel", "params/layers_*/kernel"),
        ("experts.gate#L00003", "experts.gate#L*"),
    ],
)
def test_a_role_is_a_name_without_its_layer_and_expert(name, role):
    assert place_of(name).role == role


def test_a_message_may_shorten_a_name_but_not_to_a_word_that_any_error_has():
    assert {"q_proj", "q_proj.weight", "self_attn.q_proj"} <= set(spoken_names("layers.0.self_attn.q_proj.weight"))
    assert "embedding" in spoken_names("model.embed_tokens.weight")
    for name in ("layer.0.self.value.weight", "layer.0.attn.k.weight", "layer.0.output.weight"):
        assert not any(form in "too many values to unpack in output operand" for form in spoken_names(name))


def test_the_first_and_the_last_layer_stand_for_a_role_unless_all_are_asked_for(tmp_path):
    copy = synthetic(tmp_path, None, {f"layers.{n}.up.weight": (3, 2) for n in range(11)} | {"layers.0.first": (2,)})
    for group in TENSOR_GROUPS:
        assert targets(copy, group) - {"layers.9"} == {"layers.0.up.weight", "layers.10.up.weight", "layers.0.first"}
    assert len(targets(copy, "tensor-shape", exhaustive=True)) == 12


@pytest.mark.parametrize("checked", range(4))
def test_a_loader_that_checks_only_one_layer_has_gaps(tmp_path, checked):
    def load(path):
        tensors = Checkpoint.read(path).tensors
        if tensors[f"layers.{checked}.weight"].shape != (16, 7):
            raise ValueError(f"layers.{checked}.weight")
        return tensors

    valid = Checkpoint.synthetic({"num_hidden_layers": 4}, {f"layers.{n}.weight": (16, 7) for n in range(4)})
    found = verdicts(tmp_path, load, "tensor-shape", valid=valid)
    gaps = {case.partition(":")[2] for case, judgement in found.items() if judgement.verdict == "accepted"}
    assert gaps == {"layers.0.weight", "layers.3.weight"} - {f"layers.{checked}.weight"}


def test_ids_do_not_depend_on_the_order_of_storage(tmp_path):
    forward, backward = small_model(), small_model()
    backward.tensors = dict(reversed(backward.tensors.items()))
    ids = [list(cases_of(copy_of(valid, tmp_path), *TENSOR_GROUPS, "config")) for valid in (forward, backward)]
    assert ids[0] == ids[1]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((5, 3), [(6, 3), (4, 3), (5, 4), (5, 2), (3, 5), (5, 3, 1), (15,), (1, 3), (0, 3), (10, 3)]),
        ((2, 2), [(3, 2), (1, 2), (2, 3), (2, 1), (2, 2, 1), (4,), (0, 2), (4, 2)]),
        ((4,), [(5,), (3,), (4, 1), (), (1,), (0,), (8,)]),
        ((1, 4), [(2, 4), (1, 5), (1, 3), (4, 1), (1, 4, 1), (1, 1), (0, 4)]),
        ((), [(2,)]),
        ((0,), [(1,), (0, 1), ()]),
    ],
)
def test_each_wrong_shape_comes_once_in_a_sound_container(tmp_path, shape, expected):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    valid = Checkpoint.synthetic(None, {"a": (3,), "b": shape, "c": (7,)})
    copy = copy_of(valid, tmp_path)
    cases = [case for case in plan(copy, "tensor-shape").cases if case.tensor == "b"]
    loaded = [outcome(copy, case.write, lambda path: load_file(path / "model.safetensors"), tmp_path) for case in cases]
    assert [tensors["b"].shape for tensors in loaded] == expected
    assert all(np.array_equal(tensors[name], valid.tensors[name]) for tensors in loaded for name in "ac")
    assert all(str(wrong) in case.expected.values for wrong, case in zip(expected, cases, strict=True))


@pytest.mark.parametrize(
    ("config", "head", "is_tied"),
    [
        ({"tie_word_embeddings": True}, TABLE, True),
        ({"tie_word_embeddings": True}, -TABLE, True),
        ({"text_config": {"tie_word_embeddings": True}}, -TABLE, True),
        ({}, TABLE, True),
        ({}, np.where(TABLE.max() == TABLE, 0, TABLE), False),
        ({"tie_word_embeddings": False}, TABLE, False),
    ],
)
def test_neither_half_of_a_tied_pair_is_removed_and_the_repeat_is_left_alone(tmp_path, config, head, is_tied):
    copy = synthetic(tmp_path, config, {"wte.weight": TABLE, "lm_head.weight": head, "norm.weight": (16,)})
    everything = set(copy.layout.format.tensors)
    assert targets(copy, "tensor-missing") == ({"norm.weight"} if is_tied else everything)
    assert targets(copy, "tensor-shape") == everything - ({"lm_head.weight"} if is_tied else set())


def test_equal_matrices_are_tied_under_any_name_unless_they_are_constant(tmp_path):
    tensors = {"tok": TABLE, "logits": TABLE, "a": np.ones((2, 3)), "b": np.ones((2, 3))}
    assert targets(synthetic(tmp_path, None, tensors), "tensor-missing") == {"a", "b"}


def test_shared_embeddings_and_a_bias_stored_twice_are_tied(tmp_path):
    tensors = dict.fromkeys(["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"], TABLE)
    tensors |= {"cls.predictions.bias": (37,), "cls.predictions.decoder.bias": (37,), "norm.bias": (16,)}
    assert targets(synthetic(tmp_path, {}, tensors), "tensor-missing") == {"norm.bias"}


def test_layers_are_tied_where_they_are_stored_once_and_not_where_they_are_only_equal(tmp_path):
    torch = pytest.importorskip("torch")
    once = torch.ones(3, 2)
    state = {"h.0.w": once, "h.1.w": once, "head.0.fc.w": once.clone(), "head.1.fc.w": once.clone()}
    torch.save(state, tmp_path / "model.pt")
    copy = copy_of(tmp_path / "model.pt", tmp_path)
    assert targets(copy, "tensor-missing", exhaustive=True) == {"head.0.fc.w", "head.1.fc.w", "head.0"}
    assert targets(copy, "tensor-shape", exhaustive=True) == state.keys() - {"h.1.w"}
    torch.save({"model": {"h.0.w": once, "h.1.w": once}, "config": {"n_layer": 2}}, tmp_path / "model.pt")
    assert "config/plus-one:n_layer" not in cases_of(copy_of(tmp_path / "model.pt", tmp_path), "config")


def test_looking_for_ties_reads_a_tensor_a_fixed_number_of_times():
    reads = []

    def tensor(value):
        data = (TABLE + value).tobytes()
        return Tensor(TABLE.dtype, TABLE.shape, lambda: reads.append(value) or data)

    assert find_ties({f"w{number}": tensor(number) for number in range(30)}, {}) == {}
    assert max(map(reads.count, reads)) <= 3


def test_what_a_loader_need_not_read_gets_no_case(tmp_path):
    passed_over = {
        "h.0.attn.bias": (1, 1, 4, 4),
        "h.0.attn.masked_bias": (),
        "h.0.rotary_emb.inv_freq": (2,),
        "position_ids": (1, 4),
        "h.1.eh_proj.weight": (2, 3),
        "mtp.fc.weight": (2, 3),
    }
    needed = {"h.0.c_attn.bias": (4,), "pool.attn.bias": (4,), "conversion": (2,)}
    copy = synthetic(tmp_path, {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, passed_over | needed)
    assert targets(copy, *TENSOR_GROUPS, exhaustive=True) == {*needed, "h.0"}


@pytest.mark.parametrize(("config", "layer"), [({"n_layer": 3}, "h.2"), ({}, "h.1")])
def test_the_last_layer_goes_only_where_the_config_counts_it(tmp_path, config, layer):
    tensors = {f"h.{n}.{part}.weight": (2,) for n in range(3) for part in ("up", "down")}
    copy = synthetic(tmp_path, config, tensors)
    (case,) = (case for case in plan(copy, "tensor-missing").cases if case.fault == "layer")
    left = outcome(copy, case.write, Checkpoint.read, tmp_path).tensors
    assert tensors.keys() - left.keys() == {f"{layer}.up.weight", f"{layer}.down.weight"}
    assert (case.target, case.tensor, case.role) == (layer, None, "h.*")


def test_integers_are_no_fault_in_a_quantised_checkpoint(tmp_path):
    planned = plan(synthetic(tmp_path, {"quantization_config": {"bits": 8}}, {"w": (2,)}), "tensor-dtype")
    assert not planned.cases
    assert "quantised" in planned.why_empty


def test_only_values_that_the_dtype_has_are_written(tmp_path):
    dtypes = {"half": ml_dtypes.bfloat16, "byte": ml_dtypes.float8_e4m3fn, "count": np.int32}
    copy = synthetic(tmp_path, None, {name: np.ones(3, dtype) for name, dtype in dtypes.items()})
    written = {
        case.id: str(outcome(copy, case.write, Checkpoint.read, tmp_path).tensors[case.tensor].astype(float).tolist())
        for case in plan(copy, "tensor-values").cases
    }
    assert written == {
        "tensor-values/nan:byte": "[1.0, 1.0, nan]",
        "tensor-values/nan:half": "[1.0, 1.0, nan]",
        "tensor-values/infinity:half": "[1.0, 1.0, inf]",
    }


@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint8", "int8", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float32"],
)
def test_a_probe_changes_every_value_to_a_finite_one(tmp_path, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    every_value = np.arange(2 if dtype.kind == "b" else 1 << 16, dtype=np.uint16).astype(f"u{min(dtype.itemsize, 2)}")
    values = every_value.view(dtype)
    copy = synthetic(tmp_path, None, {"probed": values, "other": TABLE})
    write = replacing(copy, {"probed": changed_tensor(copy.structure.tensors["probed"])})
    tensors = outcome(copy, write, Checkpoint.read, tmp_path).tensors
    assert (tensors["probed"].dtype, tensors["probed"].shape) == (dtype, values.shape)
    with np.errstate(invalid="ignore"):
        assert np.isfinite(tensors["probed"].astype(float)).all()
        assert (tensors["probed"].astype(float) != values.astype(float)).all()
    assert np.array_equal(tensors["other"], TABLE)


def test_a_probe_keeps_a_tie(tmp_path):
    seen = []

    def load(path):
        tensors = Checkpoint.read(path).tensors
        if tensors.get("wte.weight", TABLE[:1]).shape == TABLE.shape:
            seen.append((np.array_equal(tensors["wte.weight"], TABLE), np.array_equal(*tensors.values())))
        return 1

    valid = Checkpoint.synthetic(None, {"wte.weight": TABLE, "lm_head.weight": TABLE})
    verdicts(tmp_path, load, "tensor-shape", ["*/grow-first:*"], valid=valid, parts=["*"])
    assert set(seen) == {(True, True), (False, True)}


def test_a_float_that_is_wider_than_any_integer_keeps_its_dtype(tmp_path):
    np.savez(tmp_path / "model.npz", wide=np.ones((3, 5), np.longdouble), usual=np.ones((3, 5), np.float32))
    targets = {case.target for case in cases_of(copy_of(tmp_path / "model.npz", tmp_path), "tensor-dtype").values()}
    assert targets == ({"usual"} if np.dtype(np.longdouble).itemsize > 8 else {"usual", "wide"})


def test_packed_weights_of_bitsandbytes_may_have_any_shape_with_the_same_bytes(tmp_path):
    copy = synthetic(tmp_path, {}, {"proj.weight": (24, 1), "proj.weight.absmax": (3,)})
    cases = cases_of(copy, "tensor-shape")
    assert "tensor-shape/grow-first:proj.weight" in cases
    assert "tensor-shape/transpose:proj.weight" not in cases
