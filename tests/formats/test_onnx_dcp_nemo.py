"""The cases of ONNX, DCP and .nemo: faults that only a check stops, and variants that the reference readers take."""

import os
import pickle
import sys
import tarfile
from functools import partial

import adapter_samples
import numpy as np
import pytest
from adapter_loaders import LOADERS
from adapter_samples import CONFIG, READERS, WRITERS, run_onnx, weights
from checked_readers import Refused, checks

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild, CheckpointError
from pytest_ckptguard.formats.registry import format_of, open_format

# By sample: each check of its strict loader, and the faults that it alone stops. Without the check the loader takes
# the fault, unless that has a "!": the checkpoint then cannot be read at all.
STOPPED_BY = {
    "onnx": {
        "graph": "graph-absent",
        "opset": "opset-absent",
        "ir version": "ir-version-absent ir-version-too-new",
        "unique names": "initializer-twice",
        "data type": "type-undefined type-unknown",
        "dims": "dims-negative",
        "no overflow": "dims-overflow",
        "data size": "data-absent raw-short raw-long list-short length-short length-long",
        "one field": "two-fields",
        "location": "location-absent!",
        "data file": "location-unknown!",
        "inside the folder": "location-parent location-absolute",
        "numbers": "offset-word! length-word!",
        "not negative": "offset-negative length-negative",
        "in the file": "offset-past-end range-past-end",
        "checksum": "checksum-wrong",
    },
    "dcp": {
        "metadata": "not-metadata!",
        "covered": "chunk-absent",
        "chunk inside": "chunk-outside",
        "no overlap": "chunks-overlap",
        "chunk stored": "place-absent",
        "data file": "file-unknown!",
        "in the file": "offset-past-end!",
        "item loads": "length-short! item-zeros!",
        "is a tensor": "item-not-tensor!",
        "item shape": "item-short! item-long",
        "item dtype": "item-dtype",
    },
    "nemo-gzip": {
        "gzip": "gzip-checksum",
        "headers whole": "header-checksum",
        "weights there": "weights-absent weights-folder",
        "weights load": "weights-empty! weights-cut! weights-lfs-pointer!",
        "config there": "config-absent",
        "yaml": "config-not-yaml!",
        "mapping": "config-empty config-not-mapping",
        "unique keys": "config-duplicate-key",
    },
}
MALFORMED_GROUPS = ("file", "header", "index", "tensor-shape", "tensor-missing", "tensor-dtype", "config")


class Sample:
    """A valid checkpoint, and the cases that a run makes from it."""

    def __init__(self, name, tmp_path, as_file=False):
        (tmp_path / "valid").mkdir()
        self.file = WRITERS[name](tmp_path / "valid")
        self.tmp_path = tmp_path
        self.read, self.strict = READERS[name.partition("-")[0]], LOADERS[name.partition("-")[0]]
        (tmp_path / "work").mkdir()
        self.workspace = CaseWorkspace.of(self.file if as_file else self.file.parent, tmp_path / "work", 100)
        self.stored = self.workspace.layout.format

    def cases(self, *groups):
        return [case for group in groups for case in plan(self.workspace, group).cases]

    def written(self, *groups):
        """Each case that can be built here, with its main file, which lasts until the next."""
        for case in self.cases(*groups):
            with self.workspace.case_folder(self.tmp_path) as folder:
                try:
                    path = case.write(folder)
                except CannotBuild:
                    continue
                yield case, path / self.file.name if self.workspace.layout.is_folder else path


def same(arrays, expected):
    facts = [{name: (a.dtype, a.shape, a.tobytes()) for name, a in each.items()} for each in (arrays, expected)]
    return facts[0] == facts[1]


def takes(load, file, refusal=Exception):
    try:
        load(file)
    except refusal:
        return False
    return True


@pytest.mark.parametrize("name", WRITERS)
def test_the_package_reads_what_the_library_wrote(name, tmp_path):
    checkpoint = Checkpoint.read(WRITERS[name](tmp_path).parent)
    assert same(checkpoint.tensors, weights())
    assert name.startswith("onnx") or CONFIG.items() <= checkpoint.config.items()


@pytest.mark.parametrize("name", STOPPED_BY)
def test_each_fault_is_stopped_by_one_check(name, tmp_path):
    sample = Sample(name, tmp_path)
    found = {}
    for case, file in sample.written("header", "index"):
        with pytest.raises(Refused) as refusal:
            sample.strict(checks(), file)
        check = refusal.value.args[0]
        found[case.fault + ("" if takes(partial(sample.strict, checks(lacking=check)), file) else "!")] = check
    assert found == {fault: check for check, faults in STOPPED_BY[name].items() for fault in faults.split()}
    assert len(found) == sum(len(sample.stored.rules.get(group, ())) for group in ("header", "index"))


@pytest.mark.parametrize("name", ["onnx", "onnx-inline", "dcp", "nemo"])
def test_a_strict_loader_refuses_every_case(name, tmp_path):
    sample = Sample(name, tmp_path)
    refused = set()
    for case, file in sample.written(*MALFORMED_GROUPS):
        assert not takes(partial(sample.strict, checks()), file, refusal=Refused), case.id
        refused.add(case.group)
    assert refused >= {"file", "header", "tensor-shape", "tensor-missing", "tensor-dtype"}
    assert name.startswith("onnx") or "config" in refused


@pytest.mark.parametrize("name", WRITERS)
def test_the_reference_reader_refuses_every_damaged_file(name, tmp_path):
    sample = Sample(name, tmp_path)
    assert [case.id for case, file in sample.written("file") if takes(sample.read, file)] == []


@pytest.mark.parametrize("name", WRITERS)
def test_every_variant_is_the_same_model_in_every_reader(name, tmp_path):
    sample = Sample(name, tmp_path)
    made = set()
    for case, file in sample.written("valid"):
        assert same(sample.read(file), weights()), case.id
        assert same(sample.strict(checks(), file), weights()), case.id
        assert same(Checkpoint.read(file).tensors, weights()), case.id
        made.add(case.fault)
    assert name not in STOPPED_BY or made >= {rule.name for rule in sample.stored.rules["valid"]}


@pytest.mark.parametrize("name", ["dcp", "nemo"])
def test_the_reference_reader_takes_other_contents(name, tmp_path):
    sample, made = Sample(name, tmp_path), set()
    for case, file in sample.written("contents"):
        if case.fault == "many-tensors":
            continue  # 300 saves and loads take seconds
        assert adapter_samples.shapes_in(file) == {n: t.shape for n, t in open_format(file).tensors.items()}, case.id
        made.add(case.fault)
    assert made >= {"dtype", "shape", "empty-tensor", "odd-name", "only-empty"}


@pytest.mark.parametrize("name", STOPPED_BY)
def test_every_variant_has_other_bytes(name, tmp_path):
    sample = Sample(name, tmp_path)
    own = {rule.name for rule in sample.stored.rules["valid"]}
    contents = [file.read_bytes() for case, file in sample.written("valid") if case.fault in own]
    assert len({sample.file.read_bytes(), *contents}) == len(own) + 1


@pytest.mark.parametrize("name", ["onnx", "dcp", "nemo"])
def test_an_edited_checkpoint_opens_in_the_reference_reader(name, tmp_path):
    file = WRITERS[name](tmp_path)
    draft = Checkpoint.read(tmp_path)
    draft.tensors["embed.weight"] += 1
    assert same(READERS[name](draft.write(tmp_path / "edited") / file.name), draft.tensors)


@pytest.mark.parametrize(
    ("name", "as_file", "extra", "files"),
    [
        ("onnx", True, "onnx", {"model.onnx", "model.onnx.data"}),
        ("dcp", False, "torch", {".metadata", "__0_0.distcp"}),
        ("nemo", True, "torch", {"tiny.nemo"}),
    ],
)
def test_without_its_library_a_checkpoint_gets_the_file_group(name, as_file, extra, files, tmp_path, monkeypatch):
    (tmp_path / "saved").mkdir()
    file = WRITERS[name](tmp_path / "saved")
    monkeypatch.setitem(WRITERS, name, lambda _: file)
    monkeypatch.setitem(sys.modules, extra, None)
    sample = Sample(name, tmp_path, as_file)
    assert f"pytest-ckptguard[{extra}]" in sample.stored.why_unparsed
    assert {(case.group, case.target) for case in sample.cases(*MALFORMED_GROUPS)} == {("file", each) for each in files}


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("onnx", "location-parent", "ckptguard-outside.data', which is no file in the model's folder"),
        ("onnx", "offset-negative", "embed.weight has the offset '-2368'"),
        ("onnx", "range-past-end", r"embed.weight ends at byte \d+, but model.onnx.data has"),
        ("onnx", "raw-short", r"embed.weight is float32 of shape \(37, 16\), but has 2364 bytes"),
        ("onnx", "list-short", "the values of embed.weight do not fit"),
        ("onnx", "initializer-twice", "holds the initializer embed.weight twice"),
        ("dcp", "chunk-absent", r"chunks of model.embed.weight do not add up to its size \(37, 16\)"),
        ("dcp", "file-unknown", "stored in ckptguard-gone.distcp, which is no file"),
        ("dcp", "item-short", r"chunk of model.embed.weight at \(0, 0\) cannot be loaded"),
        ("nemo", "config-not-yaml", "model_config.yaml is not valid YAML"),
        ("nemo", "config-not-mapping", "must hold a mapping, not list"),
        ("nemo", "cut-last-byte", "tiny.nemo is a cut or damaged tar archive"),
    ],
)
def test_a_malformed_control_is_named(name, fault, message, tmp_path):
    sample = Sample(name, tmp_path)
    (case,) = [case for case in sample.cases("file", "header", "index") if case.fault == fault]
    with sample.workspace.case_folder(tmp_path) as folder, pytest.raises(CheckpointError, match=message):
        Checkpoint.read(case.write(folder))


@pytest.mark.parametrize(("name", "as_file"), [("onnx", True), ("onnx-inline", False)])
def test_onnx_runtime_runs_every_variant_form_and_content(name, as_file, tmp_path):
    sample = Sample(name, tmp_path, as_file)
    expected, made = run_onnx(sample.file), set()
    for case, file in sample.written("valid", "forms", "contents"):
        if case.fault == "onnx-links" and name == "onnx":  # the onnx package refuses a data file that is a link
            continue
        assert np.allclose(run_onnx(file), expected), case.id
        assert same(sample.read(file), weights()), case.id
        made.add(case.fault)
    assert made >= {rule.name for rule in sample.stored.rules["contents"]}
    assert ("external-data" in made) == (name == "onnx-inline")


def test_onnx_gets_only_the_tensor_cases_that_its_graph_contradicts(tmp_path):
    sample = Sample("onnx", tmp_path)
    ids = {case.id for case in sample.cases("tensor-shape")}
    assert {"tensor-shape/grow-last:embed.weight", "tensor-shape/grow-first:layers.1.mlp.up.bias"} <= ids
    assert not ids & {"tensor-shape/grow-first:embed.weight", "tensor-shape/broadcast:layers.1.mlp.up.bias"}
    run_onnx(sample.file)
    cases = sample.written("tensor-shape", "tensor-missing", "tensor-dtype")
    assert [case.id for case, file in cases if takes(run_onnx, file)] == []


def test_a_lost_onnx_initializer_is_no_input_either(tmp_path):
    model, onnx = adapter_samples.onnx_model(), sys.modules["onnx"]
    model.graph.input.append(onnx.helper.make_tensor_value_info("embed.weight", 1, [37, 16]))
    onnx.save(model, tmp_path / "model.onnx")
    draft = Checkpoint.read(tmp_path / "model.onnx")
    del draft.tensors["embed.weight"]
    with pytest.raises(onnx.checker.ValidationError, match=r"embed\.weight"):
        onnx.checker.check_model(draft.write(tmp_path / "edited"))


def test_an_onnx_file_that_only_stores_weights_has_them_all(tmp_path):
    model, onnx = adapter_samples.onnx_model(), sys.modules["onnx"]
    del model.graph.node[:]
    onnx.save(model, tmp_path / "model.onnx")
    stored = open_format(tmp_path / "model.onnx")
    assert stored.tensors.keys() == {*weights(), "shape", "spare"}
    assert not stored.graph_allows("spare", stored.tensors["spare"].resized((1, 7)))


@pytest.mark.parametrize(
    "data",
    [b"\x08\x01\x12\x03abc", b"\x08\x04\x12\x01a\xa2\x1f\x01b", b"\x08" * 5000, b"\x1f\x8b\x08", b"\x80\x04]."],
    ids=["saved-model", "core-ml", "repeated", "cut-gzip", "pickle"],
)
def test_other_files_are_not_taken_for_these_formats(data, tmp_path):
    (tmp_path / "model").write_bytes(data)
    assert format_of(tmp_path / "model") is None


def test_dcp_keeps_all_that_is_not_changed(tmp_path):
    torch = pytest.importorskip("torch")
    state = {"model": {"w": torch.ones(3, 5)}, "ema": {"w": torch.zeros(3, 5)}, "run": [{"range": range(4)}]}
    state["gaps"] = [{}, {"count": 1}]
    adapter_samples.save_dcp(tmp_path, state)
    draft = Checkpoint.read(tmp_path)
    draft.tensors = {"w": np.full((2, 5), 7, np.float32), "more": np.arange(3)}
    empty = {"model": {"w": torch.zeros(2, 5), "more": torch.zeros(3)}, "ema": {"w": torch.ones(3, 5)}}
    loaded = adapter_samples.load_dcp(draft.write(tmp_path / "edited"), {**empty, "run": [{"range": None}]})
    assert (loaded["model"]["w"].sum(), loaded["model"]["more"].tolist()) == (70, [0, 1, 2])
    assert (loaded["ema"]["w"].sum(), loaded["run"][0]["range"]) == (0, range(4))


def test_dcp_tensors_inside_one_value_get_tensor_cases_only(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    stored = open_format(adapter_samples.save_dcp(tmp_path, {"model": adapter_samples.torch_weights()}, planner))
    assert [rule.name for rule, _ in (*stored.edits("index"), *stored.edits("header"))] == ["not-metadata"]
    draft = Checkpoint.read(tmp_path)
    del draft.tensors["embed.weight"]
    assert same(Checkpoint.read(draft.write(tmp_path / "edited")).tensors, draft.tensors)


def test_a_cut_in_a_dcp_file_reaches_more_than_an_empty_chunk(tmp_path):
    sample = Sample("dcp", tmp_path)
    (case,) = [case for case in sample.cases("valid") if case.fault == "empty-chunk"]
    with sample.workspace.case_folder(tmp_path) as folder:
        assert list(open_format(case.write(folder) / ".metadata").files)[-1] == "__ckptguard0_0.distcp"


def test_dcp_metadata_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file = WRITERS["dcp"](tmp_path)
    metadata = pickle.loads(file.read_bytes())
    metadata.planner_data = MakesFolder()
    file.write_bytes(pickle.dumps(metadata))
    assert ".mkdir, and only torch's own records are unpickled" in open_format(file).why_unparsed
    assert not (tmp_path / "made").exists()


def test_a_nemo_file_with_sharded_weights_is_left_unparsed(tmp_path):
    (tmp_path / "inside" / "mp_rank_00").mkdir(parents=True)
    (tmp_path / "inside" / "mp_rank_00" / "model_weights.ckpt").write_bytes(b"weights")
    (tmp_path / "inside" / "model_config.yaml").write_text("hidden_size: 16")
    with tarfile.open(tmp_path / "large.nemo", "w") as archive:
        archive.add(tmp_path / "inside", arcname=".")
    assert "no file model_weights.ckpt" in open_format(tmp_path / "large.nemo").why_unparsed
