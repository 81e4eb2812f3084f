"""The groups that work through the format interface, against each format's own reader."""

from fnmatch import fnmatch

import numpy as np
import pytest
from case_runner import accepted, cases_of, copy_of, outcome, outcomes
from format_samples import SAMPLES, facts, make, write_gguf

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.parts.probes import with_other_values


@pytest.fixture(scope="module", params=SAMPLES)
def sample(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    file = make(request.param, folder)
    return copy_of(file.parent, folder), lambda path: facts(SAMPLES[request.param][1](path / file.name))


def test_a_tensor_case_opens_and_differs_in_that_tensor_alone(sample, tmp_path):
    copy, read = sample
    valid = outcome(copy, copy.write, read, tmp_path)
    cases = cases_of(copy, "tensor-shape", "tensor-missing", "tensor-dtype", "tensor-values").values()
    assert len(cases) > 30
    for case in cases:
        found = outcome(copy, case.write, read, tmp_path)
        assert isinstance(found, dict), case.id
        different = {name for name in valid.keys() | found.keys() if valid.get(name) != found.get(name)}
        assert different == {name for name in valid if name == case.tensor or name.startswith(f"{case.target}.")}


def test_a_valid_variant_holds_the_same_tensors_and_a_probe_holds_others(sample, tmp_path):
    copy, read = sample
    valid = outcome(copy, copy.write, read, tmp_path)
    for case_id, found in outcomes(copy, plan(copy, "valid").cases, read, tmp_path).items():
        assert found == valid, case_id
    probed = outcome(
        copy, lambda folder: copy.write(folder, with_other_values(Part("", Kind.TENSORS, copy.layout))), read, tmp_path
    )
    assert {name for name in valid if valid[name][:2] != probed[name][:2]} == set()
    assert {name for name in valid if valid[name] == probed[name]} == {"adapters"}  # which has no values


def test_every_file_case_is_refused(sample, tmp_path):
    copy, read = sample
    cases = plan(copy, "file").cases
    assert len(cases) >= 10
    # The sample's GGUF reader takes whichever parts it finds.
    assert {case for case in accepted(copy, cases, read, tmp_path) if not fnmatch(case, "file/absent:*.gguf")} == set()


def test_ids_are_unique_and_the_same_for_another_copy(sample, tmp_path):
    copy, _ = sample
    again = copy_of(copy.layout.path, tmp_path)
    groups = [name for name, group in GROUPS.items() if not group.varies]
    ids = [[case.id for group in groups for case in plan(each, group, True).cases] for each in (copy, again)]
    assert ids[0] == ids[1] == list(dict.fromkeys(ids[0]))


def test_the_metadata_of_a_gguf_file_is_its_config(tmp_path):
    gguf = pytest.importorskip("gguf")
    copy = copy_of(write_gguf(tmp_path), tmp_path)

    def stated(case):
        return outcome(copy, case.write, lambda path: gguf.GGUFReader(path).fields[case.target].contents(), tmp_path)

    found = {(case.target, case.fault): stated(case) for case in plan(copy, "config").cases}
    assert [value for (key, _), value in found.items() if key == "llama.block_count"] == [
        3,
        1,
        0,
        -2,
        "2",
        True,
        4,
        2.5,
    ]
    assert found["llama.embedding_length", "plus-one"] == 17
    assert found["llama.attention.head_count", "too-long"] == [4, 2, 2]


@pytest.mark.parametrize("has_head", [False, True])
def test_a_gguf_file_needs_no_head_and_without_one_its_vocabulary_may_be_free(tmp_path, has_head):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for value, name in enumerate(["token_embd.weight", "output.weight"][: 1 + has_head]):
        writer.add_tensor(name, np.full((37, 16), value, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    cases = cases_of(copy_of(tmp_path / "model.gguf", tmp_path), "tensor-shape", "tensor-missing")
    assert "tensor-missing/tensor:output.weight" not in cases
    assert "tensor-shape/grow-last:token_embd.weight" in cases
    assert ("tensor-shape/grow-first:token_embd.weight" in cases) == has_head


def test_the_model_arguments_of_a_torch_file_are_its_config(tmp_path):
    torch = pytest.importorskip("torch")
    state = {"h.0.weight": torch.ones(3)}
    torch.save({"model": state, "model_args": {"n_layer": 1, "labels": {0: "no"}}}, tmp_path / "ckpt.pt")
    copy = copy_of(tmp_path / "ckpt.pt", tmp_path)
    case = cases_of(copy, "config")["config/plus-one:n_layer"]
    saved = outcome(copy, case.write, lambda path: torch.load(path, weights_only=True), tmp_path)
    assert saved["model_args"] == {"n_layer": 2, "labels": {0: "no"}}


def test_the_faults_that_numpy_takes_are_not_made(tmp_path):
    copy = copy_of(make("npz", tmp_path), tmp_path)
    gone = {"header/data-long:head.weight", "header/member-twice:head.weight"}
    assert gone.isdisjoint(cases_of(copy, "header"))


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: (t, t + 1)], ids=["a tensor", "a tuple"])
def test_a_torch_file_that_holds_no_mapping_gets_variants_of_the_same_value(tmp_path, wrap):
    torch = pytest.importorskip("torch")
    saved = wrap(torch.arange(15.0).reshape(3, 5))
    torch.save(saved, tmp_path / "values.pt")
    copy = copy_of(tmp_path / "values.pt", tmp_path)
    assert "header/root-list:values.pt" not in cases_of(copy, "header")
    for result in outcomes(copy, cases_of(copy, "valid").values(), torch.load, tmp_path).values():
        torch.testing.assert_close(result, saved)


@pytest.mark.parametrize("name", ["safetensors", "shards", "ftw", "gguf", "torch"])
def test_a_form_in_bfloat16_holds_the_values_of_its_control(name, tmp_path):
    copy = copy_of(make(name, tmp_path).parent, tmp_path)
    case = cases_of(copy, "forms")["forms/dtype:bfloat16"]
    form, control = (outcome(copy, write, Checkpoint.read, tmp_path).tensors for write in (case.write, case.control))
    assert "bfloat16" in {array.dtype.name for array in form.values()}
    assert [key for key, array in control.items() if not np.array_equal(form[key].astype(array.dtype), array)] == []
