"""Quantised models under the contract of the plain one. The layouts are those in each library's source."""

import random

import pytest
from contract_samples import answer, decoder, decoder_contract, without

CONTRACT = decoder_contract()
CONFIG, SHAPES = decoder(hidden=256, inner=384, head_size=64)
UP = "model.layers.1.mlp.up_proj"
BNB_STATE = {"weight.quant_map": ("float32", 16), "weight.quant_state.bitsandbytes__nf4": ("uint8", 80)}
BNB_NESTED = BNB_STATE | {"weight.nested_absmax": ("float32", 4), "weight.nested_quant_map": ("float32", 256)}

# For each method: its settings, and the parts of a weight of these rows and columns, each as (dtype, *shape).
METHODS = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda r, c: {"weight": ("float8_e4m3fn", r, c), "weight_scale_inv": ("float32", r // 128, c // 128)},
    ),
    "fp8-rows": (
        {"quant_method": "compressed-tensors"},
        lambda r, c: {"weight": ("float8_e4m3fn", r, c), "weight_scale": ("bfloat16", r, 1)},
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 3, "group_size": 128, "desc_act": True},
        lambda r, c: {
            "qweight": ("int32", c // 32 * 3, r),
            "qzeros": ("int32", c // 128, r // 32 * 3),
            "scales": ("float16", c // 128, r),
            "g_idx": ("int32", c),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
        lambda r, c: {
            "qweight": ("int32", c, r // 8),
            "qzeros": ("int32", c // 64, r // 8),
            "scales": ("float16", c // 64, r),
        },
    ),
    "awq-gemv": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"},
        lambda r, c: {"qweight": ("int32", r, c // 8), "qzeros": ("int32", r, 1), "scales": ("float16", r, 8)},
    ),
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 128}}}},
        lambda r, c: {"weight_packed": ("int32", r, c // 8), "weight_scale": ("float16", r, c // 128)},
    ),
    "bnb-4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        lambda r, c: {"weight": ("uint8", r * c // 2, 1), "weight.absmax": ("float32", r * c // 64), **BNB_STATE},
    ),
    "bnb-4-in-floats": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        lambda r, c: {"weight": ("bfloat16", r * c // 4, 1), "weight.absmax": ("float32", r * c // 64), **BNB_STATE},
    ),
    "bnb-4-twice": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        lambda r, c: {"weight": ("uint8", r * c // 2, 1), "weight.absmax": ("uint8", r * c // 64), **BNB_NESTED},
    ),
    "compressed-blocks": (
        {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"block_structure": [128, 128]}}}},
        lambda r, c: {"weight": ("float8_e4m3fn", r, c), "weight_scale": ("float32", r // 128, c // 128)},
    ),
    "bnb-8": ({"load_in_8bit": True}, lambda r, c: {"weight": ("int8", r, c), "SCB": ("float32", r)}),
    "mlx": (
        {"bits": 4, "group_size": 64},
        lambda r, c: {
            "weight": ("uint32", r, c // 8),
            "scales": ("float16", r, c // 64),
            "biases": ("float16", r, c // 64),
        },
    ),
    "mlx-mxfp4": (
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        lambda r, c: {"weight": ("uint32", r, c // 8), "scales": ("uint8", r, c // 32)},
    ),
}


def quantised(method):
    """The config, and the dtype and shape of each tensor."""
    settings, parts_of = METHODS[method]
    tensors = {}
    for name, shape in SHAPES.items():
        if "_proj" in name:
            tensors |= {name.removesuffix("weight") + part: stored for part, stored in parts_of(*shape).items()}
        else:
            tensors[name] = ("float16", *shape)
    return {**CONFIG, "quantization" if "mlx" in method else "quantization_config": settings}, tensors


def answer_for(config, tensors, contract=CONTRACT):
    shapes = {name: tuple(shape) for name, (_, *shape) in tensors.items()}
    return answer(contract, config, shapes, {name: dtype for name, (dtype, *_) in tensors.items()})


@pytest.mark.parametrize("method", METHODS)
def test_a_whole_model_is_valid_and_each_of_its_tensors_is_needed(method):
    config, tensors = quantised(method)
    assert answer_for(config, tensors) == "valid"
    for lost in tensors:
        found = answer_for(config, {name: tensors[name] for name in tensors if name != lost})
        assert found.startswith(f"malformed: model.safetensors: {lost.removesuffix('.bitsandbytes__nf4')} is missing")
    assert f"{UP}.weight is missing" in answer_for(config, without(tensors, UP))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("changes", [{"intermediate_size": 385}, {"intermediate_size": 768}, {"num_hidden_layers": 1}])
def test_the_config_of_another_size_is_refused(method, changes):
    config, tensors = quantised(method)
    found = answer_for(config | changes, tensors)
    assert found.startswith("malformed")
    assert next(iter(changes)) in found


@pytest.mark.parametrize("method", METHODS)
def test_each_axis_of_the_values_is_judged(method):
    config, tensors = quantised(method)
    name = next(name for name in tensors if name.startswith(UP))
    dtype, rows, columns = tensors[name]
    for shape in ((rows + 1, columns), (rows, columns + 1)):
        assert f"{name} has the shape {shape}" in answer_for(config, tensors | {name: (dtype, *shape)})


def test_a_wrong_packed_shape_is_told_with_the_plain_one():
    config, tensors = quantised("mlx")
    assert answer_for(config, tensors | {f"{UP}.weight": ("uint32", 385, 32)}) == (
        f"malformed: model.safetensors: {UP}.weight has the shape (385, 32), "
        "but (intermediate_size, hidden_size) is (384, 256) in config.json, which is stored as (384, 32)"
    )


def test_the_scales_of_compressed_tensors_are_judged():
    config, tensors = quantised("compressed-tensors")
    assert "weight_scale has the shape (3, 1)" in answer_for(
        config, tensors | {f"{UP}.weight_scale": ("float16", 3, 1)}
    )


def test_both_parts_of_a_second_quantisation_are_needed():
    config, tensors = quantised("bnb-4-twice")
    assert "nested_absmax is missing" in answer_for(config, without(tensors, f"{UP}.weight.nested"))


@pytest.mark.parametrize("part", ["input_scale", "weight_zero_point"])
def test_a_part_that_only_one_weight_lacks_is_unchecked(part):
    config, tensors = quantised("fp8-rows")
    tensors |= {name.replace("weight_scale", part): ("float32", 1) for name in tensors if "weight_scale" in name}
    assert answer_for(config, tensors) == "valid"
    assert answer_for(config, without(tensors, f"{UP}.{part}")).endswith(f"has no {part}")


def test_the_scales_of_a_cache_stand_in_for_no_weight():
    config, tensors = quantised("fp8")
    keys = "model.layers.1.self_attn.k_proj"
    tensors[f"{keys}.k_scale"] = ("float32",)
    assert answer_for(config, tensors) == "valid"
    del tensors[f"{keys}.weight"]
    assert f"{keys}.weight is missing" in answer_for(config, tensors)


@pytest.mark.parametrize("method", ["fp8", "gptq", "awq"])
def test_plain_weights_under_a_quantised_config_are_unchecked(method):
    assert answer(CONTRACT, quantised(method)[0], SHAPES).endswith("says that it is quantised, and no weight is")


def test_a_file_of_mlx_without_any_layer_is_refused():
    assert "is missing" in answer(CONTRACT, CONFIG, without(SHAPES, "model.layers"), metadata={"format": "mlx"})


def test_a_layer_with_bits_of_its_own_is_valid_only_if_the_config_says_so():
    config, tensors = quantised("mlx")
    tensors[f"{UP}.weight"] = ("uint32", 384, 48)
    assert "unchecked" in answer_for(config, tensors)
    config["quantization"] = {**config["quantization"], UP: {"bits": 6, "group_size": 64}}
    assert answer_for(config, tensors) == "valid"


@pytest.mark.parametrize("method", METHODS)
def test_a_quantisation_that_the_config_does_not_state_is_unchecked(method):
    assert answer_for(CONFIG, quantised(method)[1]).startswith("unchecked")


def test_an_unknown_layout_is_unchecked_and_its_lost_weights_are_refused():
    config, tensors = quantised("awq")
    config["quantization_config"] = {**config["quantization_config"], "version": "gemv_fast"}
    assert "in a way that the validator cannot judge" in answer_for(config, tensors)
    assert f"{UP}.qweight is missing" in answer_for(config, without(tensors, f"{UP}.qweight"))


def test_a_part_that_the_writer_always_leaves_out_is_not_refused():
    config, tensors = quantised("awq")
    symmetric = {name: stored for name, stored in tensors.items() if "qzeros" not in name}
    assert answer_for(config, symmetric).endswith("it is quantised, and has no qzeros")
    assert answer_for(config, symmetric | {f"{UP}.qweight": ("int32", 256, 96)}).startswith("unchecked")


def test_a_contract_that_names_the_parts_judges_them_as_it_says():
    tensors = {"a.qweight": {"shape": [1, 2]}, "a.scales": {"shape": [3]}}
    contract = {**CONTRACT, "models": {"a": {"tensors": tensors}}}
    config = {"quantization_config": METHODS["gptq"][0]}
    assert answer_for(config, {"a.qweight": ("int32", 1, 2), "a.scales": ("float16", 3)}, contract) == "valid"
    assert "a.scales is missing" in answer_for(config, {"a.qweight": ("int32", 1, 2)}, contract)


@pytest.mark.parametrize("odd", [None, 0, -1, True, 1e308, 10**400, "4", [], [0, 0], [[]], {}, {"a": 1}])
def test_no_setting_makes_a_whole_model_malformed(odd):
    for method in METHODS:
        config, tensors = quantised(method)
        section = list(config)[-1]
        for key in config[section].keys() - {"version"}:
            assert not answer_for({**config, section: config[section] | {key: odd}}, tensors).startswith("malformed")


def test_any_mixture_of_parts_gets_an_answer():
    chance, answers = random.Random(0), set()
    models = [quantised(method) for method in METHODS]
    for _ in range(300):
        (config, tensors), (_, others) = chance.choice(models), chance.choice(models)
        name = chance.choice(list(others))
        shape = chance.choice([others[name][1:], (), (0,), (3, 3, 3)])
        changed = without(tensors, chance.choice([UP, "nothing"])) | {
            name: (chance.choice(list(tensors.values()))[0], *shape)
        }
        answers.add(answer_for(config, changed).partition(":")[0])
    assert answers == {"valid", "unchecked", "malformed"}
