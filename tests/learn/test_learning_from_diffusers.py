"""A component's contract is judged on what diffusers builds for configs that it was not learned from."""

import json

import pytest
from contract_samples import learned_from, refusal, unchecked, without

from pytest_ckptguard.validator.contract import as_contract

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")


def autoencoder(**options):
    with torch.device("meta"):
        model = diffusers.AutoencoderKL(**options)
    return json.loads(model.to_json_string()), {name: tuple(each.shape) for name, each in model.state_dict().items()}


def test_a_tiny_component_proves_the_shapes_of_a_large_one_under_both_of_its_namings():
    contract = as_contract(learned_from(autoencoder(block_out_channels=[32]), use_transformers=True).document)
    config, shapes = autoencoder(block_out_channels=[512], latent_channels=16, layers_per_block=3, use_quant_conv=False)
    old = {name.replace("to_q", "query").replace("to_k", "key"): shape for name, shape in shapes.items()}
    old = {name.replace("to_v", "value").replace("to_out.0", "proj_attn"): shape for name, shape in old.items()}
    for form in (shapes, old):
        assert unchecked(contract, config, form) == set()
        for name in list(form)[::7]:
            assert name in refusal(contract, config, form | {name: (form[name][0] + 1, *form[name][1:])})
            assert name in refusal(contract, config, without(form, name))
    stages = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    assert unchecked(contract, *autoencoder(block_out_channels=[32, 64], **stages)) == {None}
