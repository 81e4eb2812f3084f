"""Which integers of a config are taken for sizes, and which config is taken for a model's own."""

import pytest
import yaml
from part_runs import PartRun, arrays, read_weights, write_files

from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.formats.layout import read_config

WEIGHTS = arrays(
    conv_in__weight=(12, 4, 3),
    blocks__0__fc__weight=(20, 12),
    blocks__1__fc__weight=(20, 12),
    conv_out__weight=(4, 20, 3),
)
LLAMA = arrays(tok_embeddings__weight=(31, 12), layers__0__feed_forward__w1__weight=(20, 12), extra__weight=(24, 7))


def read_all_files(path):
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [read_weights(file) if file.suffix == ".safetensors" else read_config(file) for file in files]


def run_on(tmp_path, files, **options):
    return PartRun(write_files(tmp_path / "model", files), read_all_files, **options)


def matched(run, name):
    return [" ".join(".".join(path) for path in size.values) for size in run.structure(name).matched_sizes]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"net": {"stem": {"width": 12}, "innerDim": 20}}, ["net.stem.width", "net.innerDim"]),
        ({"n_fft": 12, "quality": 20, "fft_size": 12, "beam_width": 20, "size": 12, "block_size": 20}, []),
        ({"n_bins": 12, "n_ctx": 20, "channels": 3, "bit_depth": 2, "offloaded_layers": 2}, []),
        ({"latent_size": 12, "d_proj": 20, "kernel_size": 3}, ["latent_size", "d_proj", "kernel_size"]),
        ({"channels": [12, 20, 99], "betas": [12]}, ["channels.0", "channels.1"]),
        ({"stages": [{"units": 20}]}, ["stages.0.units"]),
        ({"res_blocks": 2, "frozen_layers": 2, "restarts": 2}, ["res_blocks"]),
        ({"in_channels": 4, "out_channels": 4}, ["in_channels", "out_channels"]),
        # At least one of the two is the size, so only a change of both is sure to be a fault.
        ({"width": 12, "style_dim": 12}, ["width style_dim"]),
        ({"in_channels": 4, "old": {"in_channels": 4}}, ["in_channels old.in_channels"]),
        ({"width": 12, "patients": 12}, ["width"]),
        ({"epochs": 12, "batch_size": 20, "pad_token_id": 4, "trainer": {"size": 12}, "flag": True}, []),
        ({"picture": {"width": 12, "height": 20}, "tries": 3}, []),
        ({"vocab": {"a": 9, "b": 10, "c": 11, "size": 12}}, []),
    ],
)
def test_integers_are_matched_against_shapes(tmp_path, config, expected):
    run = run_on(tmp_path, {"setup.json": config, "model.safetensors": WEIGHTS})
    assert matched(run, "setup.json") == expected


def test_what_known_sizes_explain_is_no_match(tmp_path):
    config = {"dim": 12, "vocab_size": 31, "projection_dim": 12, "pool_dim": 24, "latent_dim": 7, "lucky": 20}
    run = run_on(tmp_path, {"params.json": config, "consolidated.safetensors": LLAMA})
    assert [size.name for size in run.structure("params.json").settings if size.is_confirmed] == ["vocab_size", "dim"]
    assert matched(run, "params.json") == ["latent_dim"]


def test_a_config_of_two_models_and_one_in_another_folder_are_matched_too(tmp_path):
    files = {
        "gan.json": {"generator": {"width": 20}, "critic": {"width": 9}},
        "generator.safetensors": WEIGHTS,
        "critic.safetensors": arrays(fc__weight=(1, 9)),
        "pooling/config.json": {"embedding_dimension": 12, "lucky": 20, "size": 9},
    }
    run = run_on(tmp_path, files)
    assert matched(run, "gan.json") == ["generator.width", "critic.width"]
    assert matched(run, "pooling/config.json") == ["embedding_dimension"]
    assert run.parts["pooling/config.json"].kind is Kind.SIDE_CONFIG


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_editors_save_it_and_written_as_yaml(tmp_path, encoding):
    text = "# sizes\r\nmade: 2024-01-02\r\neps: 1.0e-05\r\nnames: {0: café}\r\nnet:\r\n  width: 12\r\n"
    run = run_on(tmp_path, {"hparams.yml": text.encode(encoding), "model.safetensors": WEIGHTS})
    assert matched(run, "hparams.yml") == ["net.width"]
    layout = run.parts["hparams.yml"].layout
    assert yaml.safe_load(layout.with_config(layout.config)["hparams.yml"]) == yaml.safe_load(text)


@pytest.mark.parametrize("text", ["a: !!python/tuple [1]", "a: &a [*a]", "a: [", "just words"])
def test_yaml_that_cannot_be_rewritten_is_listed_and_left_alone(tmp_path, text):
    folder = write_files(tmp_path / "model", {"hparams.yaml": text, "model.safetensors": WEIGHTS})
    run = PartRun(folder, lambda path: (path / "hparams.yaml").read_text())
    assert "text in no known format" in run.reasons["hparams.yaml"]
