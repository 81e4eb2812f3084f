import errno
import os
import shutil

import pytest
from case_runner import cases_of, copy_of, fresh, outcome, synthetic
from engine_runs import verdicts
from reference_loader import small_model

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.faults.own import plan_own
from pytest_ckptguard.errors import CannotBuild, CheckpointError

WEIGHTS = "model.safetensors"
needs_links = pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege on Windows")


@pytest.fixture
def valid(tmp_path):
    return small_model().write(tmp_path / "valid")


@pytest.fixture
def copy(valid, tmp_path):
    return copy_of(valid, tmp_path)


def test_the_os_error_that_opening_gives_counts_as_a_refusal_only_where_there_is_no_file(valid, tmp_path):
    copy = copy_of(valid / WEIGHTS, tmp_path)
    for case in plan(copy, "file").cases:
        result = outcome(copy, case.write, lambda path: path.read_bytes(), tmp_path)
        assert isinstance(result, (*case.expected.os_errors, CannotBuild) if case.expected.os_errors else bytes), (
            case.id
        )
        assert result != (valid / WEIGHTS).read_bytes()


def test_an_unknown_format_gets_the_file_group_and_the_others_say_why_they_are_empty(tmp_path):
    (tmp_path / "weights.custom").write_bytes(b"custom" * 100 + bytes(40))
    copy = copy_of(tmp_path / "weights.custom", tmp_path)
    cases = cases_of(copy, "file")
    kept = outcome(copy, cases["file/cut-last-byte:weights.custom"].write, os.path.getsize, tmp_path)
    assert kept == 599  # the zeros may be padding
    assert "file/zeros:weights.custom" not in cases
    for group in GROUPS.keys() - {"file", "valid", "forms", "options", "references"}:
        assert not plan(copy, group).cases
        assert "no" in plan(copy, group).why_empty


def test_weights_may_be_absent_where_the_folder_has_them_in_another_format_too(valid, tmp_path):
    (valid / "tf_model.h5").write_bytes(b"the same weights")
    faults = {case.fault for case in plan(copy_of(valid, tmp_path), "file").cases}
    assert "empty" in faults
    assert not faults & {"absent", "dangling-link", "folder"}


def test_a_single_file_in_a_folder_is_resharded_for_the_index_group(copy, valid, tmp_path):
    planned = plan(copy, "index")
    files = outcome(copy, planned.control, os.listdir, tmp_path)
    assert f"{WEIGHTS}.index.json" in files
    assert WEIGHTS not in files
    assert outcome(copy, planned.control, Checkpoint.read, tmp_path).tensors.keys() == small_model().tensors.keys()
    assert "resharded" in planned.why_optional
    assert [case.id for case in plan(copy, "index").cases] == [case.id for case in planned.cases] != []
    assert "no folder" in plan(copy_of(valid / WEIGHTS, tmp_path), "index").why_empty
    assert "too few tensors" in plan(synthetic(tmp_path, None, {"w": (2,)}), "index").why_empty


def test_a_sharded_checkpoint_has_its_index_and_one_shard_damaged(copy, tmp_path):
    sharded = copy_of(plan(copy, "index").control(fresh(tmp_path)), tmp_path)
    assert not plan(sharded, "index").why_optional
    files = {case.target for case in plan(sharded, "file").cases}
    assert files == {f"{WEIGHTS}.index.json", "model-00002-of-00002.safetensors"}
    assert len({case.target for case in plan(sharded, "file", exhaustive=True).cases}) == 3


@needs_links
@pytest.mark.parametrize(
    ("variant", "careless"),
    [
        ("hub-links", lambda path: (path / WEIGHTS).resolve().suffix == ".safetensors"),
        ("odd-path", lambda path: path.as_uri().endswith(f"{path.parent.name}/{path.name}")),
        ("unrelated-files", lambda path: all(file.suffix in (".json", ".safetensors") for file in path.iterdir())),
        ("config-key-order", lambda path: next(iter(Checkpoint.read(path).config)) == "model_type"),
        ("config-whitespace", lambda path: '"vocab_size": 37' in (path / "config.json").read_text()),
        ("config-unknown-key", lambda path: Checkpoint.read(path).config.keys() == small_model().config.keys()),
    ],
)
def test_each_valid_variant_upsets_the_loader_that_it_is_for(copy, tmp_path, variant, careless):
    (case,) = (case for case in plan(copy, "valid").cases if case.fault == variant)
    assert outcome(copy, case.write, careless, tmp_path) is False
    assert outcome(copy, copy.write, careless, tmp_path) is True


def own_case(copy, value):
    (case,) = plan_own(copy, "mine", value).cases
    return case


def test_a_fixture_may_return_a_checkpoint(copy, tmp_path):
    draft = small_model()
    del draft.tensors["embed.weight"]
    case = own_case(copy, draft)
    assert (case.id, case.expected.names, case.role, case.expected.os_errors) == ("mine/fixture", (), None, ())
    assert outcome(copy, case.write, Checkpoint.read, tmp_path).tensors.keys() == draft.tensors.keys()
    with pytest.raises(CheckpointError, match="fixture mine must return a path or a Checkpoint, not None"):
        own_case(copy, None)


def test_a_fixtures_files_are_copied_as_they_are(copy, tmp_path):
    mine = small_model().write(tmp_path / "mine")
    (mine / WEIGHTS).write_bytes(b"junk")
    case = own_case(copy, mine)
    path = case.write(fresh(tmp_path))
    assert (case.expected.os_errors, (path / WEIGHTS).read_bytes()) == ((), b"junk")
    (path / WEIGHTS).write_bytes(b"a loader's")
    assert (mine / WEIGHTS).read_bytes() == b"junk"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: None,
        lambda file: file.mkdir(),
        pytest.param(lambda file: file.symlink_to("nothing"), marks=needs_links),
    ],
    ids=["absent", "folder", "dangling"],
)
def test_the_matching_os_error_counts_for_a_fixture(copy, tmp_path, spoil):
    mine = small_model().write(tmp_path / "mine")
    (mine / WEIGHTS).unlink()
    spoil(mine / WEIGHTS)
    case = own_case(copy, mine)
    file = case.write(fresh(tmp_path)) / WEIGHTS
    assert file.is_symlink() == (mine / WEIGHTS).is_symlink()
    with pytest.raises(case.expected.os_errors):
        file.read_bytes()


def test_a_fixture_whose_path_does_not_exist_is_an_error(copy, tmp_path):
    with pytest.raises(CheckpointError, match=r"the fixture mine returned .*typo, which does not exist"):
        own_case(copy, tmp_path / "typo")


def test_a_fixture_that_cannot_be_copied_is_an_error(copy, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    case = own_case(copy, small_model().write(tmp_path / "mine"))
    monkeypatch.setattr(shutil, "copy", fill_the_disk)
    with pytest.raises(CheckpointError, match=r"mine, which the fixture mine returned, cannot be copied.*No space"):
        case.write(fresh(tmp_path))


def test_a_read_only_file_is_refused_to_a_writer_or_the_case_is_skipped(copy, tmp_path):
    case = cases_of(copy, "valid")["valid/read-only"]
    found = outcome(copy, case.write, lambda path: open(path / WEIGHTS, "r+b").close(), tmp_path)
    probe = tmp_path / "probe"
    probe.touch(0o444)
    try:
        probe.open("r+b").close()
    except PermissionError:
        assert type(found) is PermissionError
    else:
        assert type(found) is CannotBuild


@needs_links
def test_a_fixtures_links_stay_links_and_lead_to_no_file_of_the_users(copy, valid, tmp_path):
    mine = fresh(tmp_path)
    (mine / WEIGHTS).symlink_to(valid / WEIGHTS)
    (mine / "loop").symlink_to(mine)
    folder = fresh(tmp_path)
    path = own_case(copy, mine).write(folder)
    assert (path / WEIGHTS).is_symlink()
    assert (path / WEIGHTS).resolve().is_relative_to(folder.resolve())
    assert (path / WEIGHTS).read_bytes() == (valid / WEIGHTS).read_bytes()
    assert (path / "loop").resolve() == path.resolve()


def test_advice_to_install_git_lfs_names_the_cause_of_a_pointer(tmp_path):
    def load(path):
        if (path / WEIGHTS).read_bytes().startswith(b"version"):
            raise ValueError("You seem to have cloned a repository without having git-lfs installed.")
        return Checkpoint.read(path).tensors

    assert [judgement.verdict for judgement in verdicts(tmp_path, load, "file", ["file/lfs-pointer:*"]).values()] == [
        "rejected"
    ]
