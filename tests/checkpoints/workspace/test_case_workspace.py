"""A case has its own change and no other, whatever came before it, and the user's files are never written to."""

import mmap
import os
import random
import shutil
import tracemalloc
from types import SimpleNamespace

import checked_readers
import numpy as np
import pytest
from case_runner import copy_of, fresh, outcome
from format_samples import SAMPLES, facts, make
from reference_loader import small_model

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints import workspace
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.checkpoints.workspace import reuse
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.content import Span, chunks, read_all

WEIGHTS = "model.safetensors"


@pytest.fixture
def valid(tmp_path):
    return small_model().write(tmp_path / "small")


@pytest.fixture
def all_large(monkeypatch):
    """Treat every file as a large one."""
    monkeypatch.setattr(reuse, "SMALL_FILE", 1)
    monkeypatch.setattr(workspace, "LARGE_FILE", 1)
    monkeypatch.setattr(workspace.source, "LARGE_FILE", 1)
    for name in ("safetensors", "gguf", "ftw"):
        monkeypatch.setattr(f"pytest_ckptguard.formats.{name}.container.LARGE_FILE", 1)


@pytest.fixture
def copied(all_large, monkeypatch, tmp_path):
    """The lengths of the spans that are copied into reused files."""
    if not reuse.FileReuser(fresh(tmp_path)).can_reuse:
        pytest.skip("needs a file system that shows every write and every open file")
    lengths = []

    def counted(span):
        lengths.append(len(span))
        return chunks(span)

    monkeypatch.setattr(reuse, "chunks", counted)
    return lengths


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\xff")


def through_a_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[-1] ^= 1


def keeping_the_time(path):
    status = path.stat()
    through_a_mapping(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "overwrite": overwrite,
    "mmap": through_a_mapping,
    "same-time": keeping_the_time,
    "truncate": lambda path: os.truncate(path, 5),
    "chmod": lambda path: path.chmod(0o400),
    "unlink": lambda path: path.unlink(),
}


@pytest.mark.usefixtures("all_large")
@pytest.mark.parametrize("group", ["file", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_loader_does_to_a_case_reaches_neither_the_user_nor_the_next_case(valid, tmp_path, damage, group):
    def spoil(folder):
        for path in list(folder.iterdir()):
            DAMAGE[damage](path)
        return "spoiled"

    users = contents(valid)
    copy = copy_of(valid, tmp_path)
    control = plan(copy, group).control
    before = outcome(copy, control, contents, tmp_path)
    for _ in range(3):
        assert outcome(copy, control, spoil, tmp_path) == "spoiled"
        assert outcome(copy, control, contents, tmp_path) == before
    assert outcome(copy, copy.write, contents, tmp_path) == contents(valid) == users


@pytest.mark.usefixtures("all_large")
def test_no_file_of_a_case_is_a_link(valid, tmp_path):
    """onnx refuses a file that has a second hard link."""
    copy = copy_of(valid, tmp_path)
    for _ in range(2):
        statuses = outcome(copy, copy.write, lambda path: [file.lstat() for file in path.iterdir()], tmp_path)
        assert {status.st_nlink for status in statuses} == {1}


@pytest.mark.usefixtures("all_large")
def test_a_reused_file_has_exactly_the_bytes_of_each_case(valid, tmp_path):
    copy, generator = copy_of(valid, tmp_path), random.Random(0)
    for _ in range(100):
        pieces = []
        for _ in range(generator.randrange(5)):
            span = Span(valid / WEIGHTS, generator.randrange(0, 400, 100), generator.randrange(0, 400, 100))
            pieces.append(generator.choice([span, span, generator.randbytes(100)]))
        name = generator.choice([WEIGHTS, WEIGHTS, "other"])
        with copy.case_folder(tmp_path) as folder:
            assert (copy.write(folder, {WEIGHTS: None, name: pieces}) / name).read_bytes() == read_all(pieces)


@pytest.mark.parametrize("sample", ["safetensors", "shards", "gguf", "gguf-split", "ftw-one-shard"])
def test_another_shape_of_the_same_tensor_copies_no_other_tensor(sample, copied, tmp_path):
    file, name = make(sample, tmp_path), "blk.1.norm.weight"
    copy = copy_of(file.parent, tmp_path)
    old = copy.layout.format.tensors
    for shape in [(17,), (15,), (16, 2, 1), (0,)]:
        tensors = {**old, name: old[name].resized(shape)}
        copied.clear()
        with copy.case_folder(tmp_path) as folder:
            path = copy.write(folder, copy.layout.with_tensors(tensors))
            assert facts(SAMPLES[sample][1](path / file.name)) == facts({n: t.array() for n, t in tensors.items()})
        assert sum(copied) > 10_000 if shape == (17,) else sum(copied) <= tensors[name].nbytes


@pytest.mark.parametrize("sample", ["safetensors", "gguf"])
def test_a_case_of_a_large_file_breaks_the_same_rule_as_that_of_a_small_one(sample, request, tmp_path):
    def judged(folder):
        try:
            return getattr(checked_readers, f"read_{sample}")(checked_readers.checks(), folder / file.name)
        except checked_readers.Refused as refusal:
            return refusal.args[0]

    def results():
        copy = copy_of(file.parent, tmp_path)
        cases = [case for group in ("header", "tensor-shape", "tensor-missing") for case in plan(copy, group).cases]
        # A record that is not there is read from whatever follows the header, so its refusal may differ.
        cases = [case for case in cases if case.fault != "tensor-count-high"]
        return {case.id: outcome(copy, case.write, judged, tmp_path) for case in cases}

    file = make(sample, tmp_path)
    small = results()
    request.getfixturevalue("all_large")
    assert len(small) > 50
    assert results() == small


def test_a_file_that_is_absent_or_small_in_one_case_is_kept_for_the_next(copied, monkeypatch, valid, tmp_path):
    monkeypatch.setattr(reuse, "SMALL_FILE", 1000)
    copy = copy_of(valid, tmp_path)
    for changes in ({}, {WEIGHTS: None}, {WEIGHTS: b"small"}, {}):
        with copy.case_folder(tmp_path) as folder:
            copy.write(folder, changes)
    assert copied == [(valid / WEIGHTS).stat().st_size]


@pytest.mark.usefixtures("all_large")
@pytest.mark.parametrize("system", ["this", "darwin", "no-leases"])
def test_a_mapping_that_the_loader_keeps_is_not_changed_by_later_cases(system, valid, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("invalid argument")

    if system == "darwin":
        monkeypatch.setattr(reuse, "sys", SimpleNamespace(platform=system))
    elif system == "no-leases" and os.name == "posix":
        monkeypatch.setattr("fcntl.fcntl", refuse)
    copy = copy_of(valid, tmp_path)
    kept = outcome(copy, copy.write, lambda path: np.memmap(path / WEIGHTS, mode="r"), tmp_path)
    with copy.case_folder(tmp_path) as folder:
        copy.write(folder, {WEIGHTS: bytes(len(kept))})
    assert bytes(kept) == (valid / WEIGHTS).read_bytes()


@pytest.mark.usefixtures("all_large")
def test_scratch_space_is_bounded_and_released(tmp_path):
    valid = Checkpoint.synthetic({"n": 1}, dict.fromkeys("abcd", (400, 400))).write(tmp_path / "valid")
    scratch, sizes = fresh(tmp_path), []
    copy = workspace.CaseWorkspace.of(valid, fresh(scratch), 9)
    for group in ("file", "index", "header"):
        for case in plan(copy, group).cases:
            outcome(copy, case.write, lambda _: sizes.append(size_of(scratch)), scratch)
    assert size_of(valid) < max(sizes) < 2.1 * size_of(valid)
    copy.release()
    assert size_of(scratch) <= 1
    assert "model.safetensors.index.json" in outcome(copy, plan(copy, "index").control, contents, tmp_path)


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
    assert set(outcome(copy, copy.write, contents, tmp_path)) == {"config.json", WEIGHTS}


@pytest.mark.usefixtures("all_large")
@pytest.mark.parametrize("change", [overwrite, os.unlink])
def test_no_case_is_written_from_a_large_file_that_has_changed(valid, tmp_path, change):
    os.utime(valid / WEIGHTS, (0, 0))
    copy = copy_of(valid, tmp_path)
    change(valid / WEIGHTS)
    with pytest.raises(CheckpointError, match="changed while its cases ran"):
        copy.write(fresh(tmp_path))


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
        (lambda folder: os.truncate(folder / WEIGHTS, 1000), 1, "model.safetensors: .* has 1000.* write it again"),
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
        groups = [
            plan(copy, group).cases
            for group in ("tensor-shape", "tensor-missing", "tensor-values", "file", "header", "index")
        ]
        tensors = copy.layout.format.tensors
        changes = copy.layout.with_tensors({**tensors, "embed.weight": changed_tensor(tensors["embed.weight"])})
        for write in [copy.writer(lambda: changes), *(cases[0].write for cases in groups if cases)]:
            assert outcome(copy, write, os.path.isdir, tmp_path) is True
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < embedding.nbytes * 0.75
