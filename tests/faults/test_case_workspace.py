import mmap
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from case_runner import cases_of, copy_of, fresh, outcome
from reference_loader import small_model

from pytest_ckptguard import Checkpoint, workspace
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.faults.catalogue import plan
from pytest_ckptguard.faults.groups import DEFAULT_GROUPS, OPT_IN_GROUPS
from pytest_ckptguard.faults.probes import changed

WEIGHTS = "model.safetensors"


@pytest.fixture
def valid(tmp_path):
    return small_model().write(tmp_path / "small")


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\xff")


def through_a_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[-1] ^= 1


def keeping_the_time(path):
    status = path.stat()
    overwrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "overwrite": overwrite,
    "mmap": through_a_mapping,
    "truncate": lambda path: os.truncate(path, 5),
    "chmod": lambda path: path.chmod(0o400),
    "unlink": lambda path: path.unlink(),
}


@pytest.mark.parametrize("rows", [3, 30_000], ids=["small", "large"])
@pytest.mark.parametrize("group", ["file", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_loader_does_to_a_case_reaches_neither_the_user_nor_the_next_case(tmp_path, damage, group, rows):
    valid = Checkpoint.synthetic({"n": 1}, {"a": (rows, 2), "b": (rows, 3)}).write(tmp_path / "valid")
    users = contents(valid)
    copy = copy_of(valid, tmp_path)
    controls = [plan(copy, group).control, copy.write]
    before = [outcome(copy, control, contents, tmp_path) for control in controls]
    for _ in range(2):
        assert (
            outcome(copy, controls[0], lambda path: list(map(DAMAGE[damage], list(path.iterdir()))), tmp_path)[0]
            is None
        )
        assert [outcome(copy, control, contents, tmp_path) for control in controls] == before
    assert contents(valid) == users


@pytest.mark.parametrize(("rows", "trust_time"), [(3, True), (30_000, False)])
def test_a_write_that_leaves_the_time_alone_is_noticed(tmp_path, monkeypatch, rows, trust_time):
    monkeypatch.setattr(workspace, "time_shows_mapped_writes", lambda _: trust_time)
    copy = copy_of(Checkpoint.synthetic(None, {"a": (rows, 2)}), tmp_path)
    before = outcome(copy, copy.write, contents, tmp_path)
    assert outcome(copy, copy.write, lambda path: keeping_the_time(path / WEIGHTS), tmp_path) is None
    assert outcome(copy, copy.write, contents, tmp_path) == before


@pytest.mark.parametrize("form", ["hub-links", "shards"])
def test_a_write_that_leaves_the_time_alone_is_noticed_in_any_form(valid, tmp_path, form):
    copy = copy_of(valid, tmp_path)
    write = plan(copy, "index").control if form == "shards" else cases_of(copy, "valid")["valid/hub-links"].write
    before = [outcome(copy, each, contents, tmp_path) for each in (write, copy.write)]
    assert outcome(copy, write, lambda path: keeping_the_time(path / "config.json"), tmp_path) is None
    assert [outcome(copy, each, contents, tmp_path) for each in (copy.write, write)] == before[::-1]


def test_a_case_links_to_the_copy_and_never_to_the_users_files(valid, tmp_path):
    copy = copy_of(valid, tmp_path)
    inode = (copy.layout.root / WEIGHTS).stat().st_ino
    for case in cases_of(copy, "config").values():
        found = outcome(copy, case.write, lambda path: (path / WEIGHTS).stat().st_ino, tmp_path)
        assert (found == inode) == (case.fault != "ungrouped")  # which resizes tensors too
    assert (valid / WEIGHTS).stat().st_nlink == 1


def test_without_hard_links_a_case_gets_copies(valid, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    copy = copy_of(valid, tmp_path)
    assert outcome(copy, copy.write, contents, tmp_path) == contents(valid)


def test_a_case_keeps_the_names_of_folders_and_files(valid, tmp_path):
    (valid / "extra" / "deep").mkdir(parents=True)
    (valid / "extra" / "deep" / "notes.txt").write_text("kept")
    path = copy_of(valid, tmp_path).write(fresh(tmp_path))
    assert (path.name, (path / "extra" / "deep" / "notes.txt").read_text()) == ("small", "kept")
    path = copy_of(valid / WEIGHTS, tmp_path).write(fresh(tmp_path))
    assert list(path.parent.iterdir()) == [path.with_name(WEIGHTS)] == [path]


@pytest.mark.parametrize(
    "change", [lambda f: os.truncate(f / WEIGHTS, 9), lambda f: (f / "new").touch(), shutil.rmtree]
)
def test_a_copy_knows_when_the_users_files_have_changed(valid, tmp_path, change):
    copy = copy_of(valid, tmp_path)
    assert copy.is_copy_of(valid)
    assert not copy.is_copy_of(valid / WEIGHTS)
    assert not copy.is_copy_of(small_model())
    change(valid)
    assert not copy.is_copy_of(valid)
    overwrite(copy.layout.root / WEIGHTS)
    with pytest.raises(CheckpointError, match="changed while its cases ran"):
        copy.restore()


@pytest.mark.parametrize("edit", [lambda c: c.config["layer_types"].pop(), lambda c: c.tensors["embed.weight"].fill(0)])
def test_a_checkpoint_that_is_edited_later_does_not_change_its_copy(tmp_path, edit):
    checkpoint = small_model()
    copy = copy_of(checkpoint, tmp_path)
    before = outcome(copy, copy.write, contents, tmp_path)
    assert copy.is_copy_of(checkpoint)
    edit(checkpoint)
    assert not copy.is_copy_of(checkpoint)
    outcome(copy, copy.write, lambda path: list(map(overwrite, path.iterdir())), tmp_path)
    assert outcome(copy, copy.write, contents, tmp_path) == before


@pytest.mark.parametrize(
    ("spoil", "limit", "message"),
    [
        (shutil.rmtree, 1, "does not exist.*`checkpoints`"),
        (lambda folder: os.truncate(folder / WEIGHTS, 1000), 1, "model.safetensors has .* write it again"),
        (lambda folder: (folder / "config.json").write_text("{"), 1, "config.json is not valid JSON"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com"), 1, "git lfs pull"),
        (lambda folder: os.truncate(folder / WEIGHTS, 3 << 20), 2, r"3\.0 MiB.*limit is 2 MiB.*`size-limit`"),
    ],
)
def test_an_unfit_checkpoint_is_refused_before_anything_is_copied(valid, tmp_path, spoil, limit, message):
    spoil(valid)
    folder = fresh(tmp_path)
    with pytest.raises(CheckpointError, match=message) as refusal:
        workspace.CaseWorkspace.of(valid, folder, limit)
    assert str(valid) in str(refusal.value)
    assert list(folder.iterdir()) == []


def test_a_checkpoint_in_memory_has_the_same_limit_and_other_values_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="size-limit"):
        copy_of(small_model(), tmp_path, size_limit=0.001)
    with pytest.raises(CheckpointError, match="a path or a Checkpoint, not None"):
        copy_of(None, tmp_path)


def test_memory_never_holds_a_model(tmp_path):
    embedding = np.ones((1024, 4096), np.float32)
    tied = {"embed.weight": embedding, "lm_head.weight": embedding}
    valid = Checkpoint(None, {"a": embedding[0], "b": embedding[0], **tied}).write(tmp_path / "valid")
    tracemalloc.start()
    try:
        copy = copy_of(valid, tmp_path)
        groups = [plan(copy, group).cases for group in (*DEFAULT_GROUPS, *OPT_IN_GROUPS)]
        for write in [changed(copy, ["embed.weight"]), *(cases[0].write for cases in groups if cases)]:
            assert outcome(copy, write, os.path.isdir, tmp_path) is True
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < embedding.nbytes * 0.75
