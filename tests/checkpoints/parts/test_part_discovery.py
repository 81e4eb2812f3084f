"""Which parts of a checkpoint are found to be used, for loaders that behave in different ways."""

import contextlib

import numpy as np
import pytest
from part_runs import PartRun, arrays, read_json, read_weights, write_files

from pytest_ckptguard.checkpoints.parts.discovery import MAX_PARTS, MAX_ROLES
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.errors import CheckpointError, SettingsError
from pytest_ckptguard.formats.layout import Layout

CONFIG = {"hidden_size": 6, "vocab_size": 11}
MODEL = arrays(embed__weight=(11, 6), norm__weight=6)
HALF = {name: array.astype(np.float16) for name, array in MODEL.items()}
VAE = arrays(1, conv__weight=(5, 7))
ONE_MODEL = {"config.json": CONFIG, "model.safetensors": MODEL}
WITH_VARIANT = {**ONE_MODEL, "model.fp16.safetensors": HALF}
PIPELINE = {
    "model_index.json": {"unet": "UNet", "vae": "VAE"},
    "unet/config.json": CONFIG,
    "unet/model.safetensors": MODEL,
    "vae/model.safetensors": VAE,
    "README.md": "# A pipeline\n",
}
SHARDED = {
    "model.safetensors.index.json": {"weight_map": {"embed.weight": "a.safetensors", "norm.weight": "b.safetensors"}},
    "a.safetensors": {"embed.weight": MODEL["embed.weight"]},
    "b.safetensors": {"norm.weight": MODEL["norm.weight"]},
}


@pytest.fixture
def run(tmp_path):
    def run(files, loader, **options):
        found = PartRun(write_files(tmp_path / "model", files), loader, **options)
        loads = [name.split(" ")[0] for name in found.tried]
        assert max(map(loads.count, loads), default=0) <= 4
        listed = [name for part in found.parts.values() for name in part.listed_names]
        assert sorted([*listed, *found.reasons]) == sorted(files)
        return found

    return run


def load_model(path, name="model.safetensors"):
    return read_json(path / "config.json"), read_weights(path / name)


def load_any_copy(path):
    name = "model.safetensors" if (path / "model.safetensors").exists() else "model.fp16.safetensors"
    return load_model(path, name)


def load_pipeline_without_vae(path):
    read_json(path / "model_index.json")
    vae = path / "vae/model.safetensors"
    return load_model(path / "unet"), read_weights(vae) if vae.exists() else {}


def silent(loader):
    return lambda path: loader(path) and None


def constant(loader):
    return lambda path: bool(loader(path))


BODIES = pytest.mark.parametrize("body", [lambda loader: loader, silent, constant], ids=["result", "none", "constant"])


def test_one_model_has_ids_without_a_part(run):
    found = run(ONE_MODEL, load_model)
    assert {name: (part.kind, part.has_bare_ids, part.is_optional) for name, part in found.parts.items()} == {
        "config.json": (Kind.CONFIG, True, False),
        "model.safetensors": (Kind.FILE | Kind.TENSORS, True, False),
    }
    assert found.tried == ["config.json as junk", "config.json left out"]


@BODIES
def test_a_fallback_is_not_used_and_is_left_out_of_the_cases(run, body):
    found = run(WITH_VARIANT, body(load_any_copy))
    assert set(found.reasons) == {"model.fp16.safetensors"}
    assert not found.parts["model.safetensors"].is_optional
    assert set(found.parts["model.safetensors"].layout.names) == set(ONE_MODEL)
    assert found.parts["model.safetensors"].prefix_for("norm.weight") == ""


def test_a_loader_that_turns_to_an_equal_copy_on_any_error_uses_its_first_choice(run):
    def load(path):
        with contextlib.suppress(Exception):
            return load_model(path, "second.safetensors")
        return load_model(path)

    assert set(run({**ONE_MODEL, "second.safetensors": MODEL}, load).reasons) == {"model.safetensors"}


@BODIES
def test_the_variant_that_the_loader_asks_for_gets_the_config(run, body):
    found = run(WITH_VARIANT, body(lambda path: load_model(path, "model.fp16.safetensors")))
    assert set(found.reasons) == {"model.safetensors"}
    assert found.parts["config.json"].layout.format.file.name == "model.fp16.safetensors"


def test_a_copy_that_is_only_opened_is_not_used(run):
    def load(path):
        others = [read_weights(file) for file in path.glob("*.safetensors")]
        return load_model(path) if others else None

    found = run({**WITH_VARIANT, "critic.safetensors": VAE}, load)
    assert "its result shows only model.safetensors" in found.reasons["model.fp16.safetensors"]
    assert found.parts["critic.safetensors"].needs_evidence
    assert not found.parts["model.safetensors"].needs_evidence


@BODIES
def test_weights_whose_absence_is_tolerated_are_used_and_required(run, body):
    found = run(PIPELINE, body(load_pipeline_without_vae))
    assert set(found.reasons) == {"README.md"}
    assert not any(part.is_optional or part.has_bare_ids for part in found.parts.values())
    assert found.parts["model_index.json"].kind is Kind.SIDE_CONFIG
    assert found.parts["unet/config.json"].kind is Kind.CONFIG


@BODIES
def test_a_config_that_defaults_can_replace_is_optional(run, body):
    def load(path):
        extra = path / "generation_config.json"
        return load_model(path), read_json(extra) if extra.exists() else {}

    found = run({**ONE_MODEL, "generation_config.json": {"top_k": 6}}, body(load))
    assert found.parts["generation_config.json"].is_optional
    assert not found.parts["generation_config.json"].has_bare_ids
    assert found.parts["config.json"].has_bare_ids


def test_a_config_of_sizes_is_required_even_if_the_loader_swallows_its_errors(run):
    def load(path):
        config = CONFIG
        with contextlib.suppress(Exception):
            config = read_json(path / "config.json")
        return config, read_weights(path / "model.safetensors")

    assert not run(ONE_MODEL, load).parts["config.json"].is_optional


@BODIES
def test_a_config_that_is_never_read_has_no_case(run, body):
    found = run(ONE_MODEL, body(lambda path: read_weights(path / "model.safetensors")))
    assert set(found.parts) == {"model.safetensors"}


def test_a_loader_that_reads_nothing_still_gets_cases(run):
    assert set(run(WITH_VARIANT, lambda path: None).parts) == set(ONE_MODEL)


def test_an_index_that_the_loader_passes_over_is_left_alone_and_its_shards_are_not(run):
    found = run(SHARDED, lambda path: [read_weights(file) for file in sorted(path.glob("*.safetensors"))])
    assert found.reasons == {"model.safetensors.index.json": "the loader finds the shards without reading their index"}
    assert found.parts["model.safetensors.index.json"].ignores_index


@pytest.mark.parametrize("shards", [{}, SHARDED], ids=["shards-removed", "shards-kept"])
def test_a_stale_index_is_not_used(run, shards):
    index = "model.safetensors.index.json"
    found = run({**ONE_MODEL, index: SHARDED[index], **shards}, load_model)
    assert set(found.parts) == set(ONE_MODEL)
    assert found.parts["config.json"].layout.format.file.name == "model.safetensors"


def test_an_index_without_its_shards_is_still_an_error(tmp_path):
    files = {name: content for name, content in SHARDED.items() if name != "b.safetensors"}
    with pytest.raises(CheckpointError, match=r"lists the shard 'b\.safetensors'"):
        Layout.read(write_files(tmp_path, files))


def test_only_the_newest_step_of_an_unknown_format_is_used(run):
    def load(path):
        return np.fromfile(max(path.glob("*/weights.raw")), np.uint8)

    found = run({f"{step}/weights.raw": bytes(range(step, 200)) for step in (1, 2)}, load)
    assert set(found.parts) == {"2/weights.raw"}
    assert found.parts["2/weights.raw"].is_optional


@BODIES
def test_a_file_of_which_only_the_start_is_read_is_not_cut(run, body):
    def load(path):
        return [np.frombuffer((path / name).read_bytes(), np.uint8, 150) for name in ("a.db", "b.db")]

    found = run({"a.db": bytes(range(200)), "b.db": bytes(range(150))}, body(load))
    assert {case.target for case in found.cases("file/cut-*")} == {"b.db"}
    assert {case.target for case in found.cases("file/empty:*")} == {"a.db", "b.db"}
    assert found.gaps("file/cut-*") == set()


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("vae/*", {"vae/model.safetensors"}),
        ("unet", {"unet/config.json", "unet/model.safetensors"}),
        ("**/model_index.json", {"model_index.json"}),
        ("*.safetensors", {"unet/model.safetensors", "vae/model.safetensors"}),
    ],
)
def test_the_setting_names_the_parts_and_nothing_is_tried(run, glob, expected):
    found = run(PIPELINE, load_pipeline_without_vae, globs=[glob])
    assert (set(found.parts), found.tried) == (expected, [])
    assert set(found.reasons.values()) == {"the setting `parts` does not name it"}


def test_a_glob_that_matches_nothing_is_an_error(run):
    with pytest.raises(SettingsError, match=r"'clip/\*', which matches no part.*vae/model.safetensors"):
        run(PIPELINE, load_pipeline_without_vae, globs=["vae/*", "clip/*"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({f"{n}.raw": b"\1\2" for n in range(MAX_PARTS + 1)}, "501 parts, and the limit is 500"),
        ({"m.safetensors": {f"w{n}": np.zeros(1) for n in range(MAX_ROLES + 1)}}, "1,501 roles .* limit is 1,500"),
    ],
)
def test_a_checkpoint_past_a_limit_is_refused_before_any_trial(run, files, message):
    loads = []
    with pytest.raises(CheckpointError, match=message):
        run(files, loads.append)
    assert len(loads) == 1
