"""Each fault breaks the rule that it names, and a loader that lacks just that check is caught."""

import json
import os
import re
from pathlib import Path

import checked_readers
import pytest
from checked_readers import Refused, checks
from format_samples import SAMPLES, cases, make

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.layout import Layout

# By sample: each check of its reader, and the faults that it alone stops. Without the check the reader takes the
# fault, unless that has a "!": the file then cannot be read at all, or the fault must break a second rule too.
STOPPED_BY = {
    "safetensors": {
        "length in file": "length-zero! length-past-end!",
        "length limit": "length-over-limit! length-huge!",
        "utf-8": "not-utf8",
        "json": "not-json!",
        "root object": "not-object!",
        "no bom": "bom",
        "nothing after json": "nul-padding",
        "metadata": "metadata-number metadata-list",
        "entry": "entry-not-object! dtype-absent! shape-absent! offsets-absent!",
        "dtype": "dtype-unknown dtype-number",
        "shape": "shape-string shape-negative shape-fraction shape-bool shape-overflow shape-negative-pair shape-float",
        "element count": "shape-wraps",
        "depth": "json-deep!",
        "unique fields": "duplicate-field",
        "offsets": "offsets-string offsets-three offsets-float offsets-negative!",
        "range order": "range-reversed",
        "range length": "range-short range-long",
        "no gap": "gap-at-start gap",
        "no overlap": "overlap shared-range",
        "data size": "trailing-byte",
    },
    "shards": {
        "json": "json-cut!",
        "utf-8": "not-utf8",
        "root object": "not-object!",
        "file exists": "shard-absent! shard-dangling! shard-folder!",
        "data size": "shard-short",
        "depth": "json-deep!",
        "weight map": "map-absent! map-empty! map-list!",
        "shard name": "entry-number!",
        "listed tensors exist": "tensor-gone shard-copy",
        "all shards listed": "shard-unlisted",
    },
    "ftw": {
        "json": "json-cut!",
        "utf-8": "not-utf8",
        "root object": "not-object!",
        "file exists": "shard-absent! shard-dangling! shard-folder! shard-folder-sized!",
        "no link loop": "shard-link-loop!",
        "depth": "json-deep!",
        "unique fields": "shard-key-twice tensor-key-twice",
        "small integers": "integer-overflow",
        "file size": "shard-short shard-long shard-link-wrong-size",
        "unique keys": "duplicate-key",
        "finite": "nan infinity minus-infinity float-overflow",
        "field present": "index-no-format! index-no-version! index-no-align! index-no-shard-limit! "
        "index-no-total-bytes! index-no-shards! index-no-tensors! shard-no-file! "
        "shard-no-global-off! shard-no-nbytes! tensor-no-name! tensor-no-kind! tensor-no-dtype! "
        "tensor-no-shape! tensor-no-global-off! tensor-no-nbytes!",
        "format": "format-other",
        "version": "version-2",
        "integer": "version-true version-float limit-huge total-negative! total-huge! total-float "
        "shard-offset-huge! shard-offset-false shard-size-true! size-true tensor-offset-false "
        "tensor-offset-float",
        "align": "align-8192",
        "limit": "limit-unaligned limit-zero",
        "total aligned": "total-unaligned",
        "field type": "shards-object! tensors-object! name-number! tensor-name-number kind-number dtype-number "
        "shape-string",
        "plain name": "name-parent name-absolute name-slash name-backslash name-dot-dot! name-empty! name-nul! "
        "name-surrogate!",
        "unique files": "name-twice",
        "object": "shard-not-object! tensor-not-object!",
        "shard no gap": "shard-gap",
        "shard no overlap": "shard-overlap!",
        "shard total": "shards-short-of-total shards-past-total",
        "shard aligned": "shard-offset-unaligned shard-size-unaligned",
        "range end": "shard-end-overflow tensor-end-overflow",
        "within limit": "shard-over-limit",
        "not empty": "shard-empty",
        "shards iff tensors": "shard-without-tensors tensors-without-shard",
        "unique names": "tensor-name-twice",
        "dtype": "dtype-unknown dtype-attribute",
        "dimensions": "shape-true shape-float shape-negative",
        "shape overflow": "shape-count-overflow shape-size-overflow shape-empty-huge",
        "nbytes": "size-wrong",
        "tensor aligned": "tensor-offset-unaligned",
        "tensor total": "tensor-past-total last-entry-removed",
        "tensor no overlap": "tensor-overlap empty-inside",
        "tensor no gap": "first-entry-removed! middle-entry-removed!",
        "bank one way": "bank-both-ways",
        "bank rows": "bank-rows",
        "bank layers": "bank-layer-absent",
    },
    "gguf-split": {
        "magic": "magic",
        "version": "version-0 version-1 version-4",
        "within file": "key-count-high! key-count-low! string-past-end! array-past-end! string-huge!",
        "name": "tensor-count-high!",
        "counts": "tensor-count-huge!",
        "key present": "key-empty",
        "item type": "item-type",
        "value type": "value-type",
        "unique keys": "duplicate-key",
        "alignment": "alignment-zero! alignment-12",
        "alignment type": "alignment-type",
        "one shape for a name": "name-twice",
        "unique names": "tensor-twice",
        "element count": "shape-overflow shape-wraps",
        "tensor type": "type-unknown type-retired",
        "whole blocks": "block-size",
        "offset aligned": "offset-unaligned",
        "no overlap": "overlap",
        "data in file": "offset-past-end offset-wraps",
        "architecture": "no-architecture",
        "family keys": "no-family-key",
        "file exists": "part-absent!",
        "split number": "split-number",
        "split count": "split-count",
        "split tensors": "split-tensor-count",
    },
    "npz": {
        "zip": "no-directory! bare-npy!",
        "crc": "bad-crc",
        "magic": "magic",
        "version": "version",
        "dict": "not-dict!",
        "keys": "descr-absent! fortran-order-absent shape-absent! key-unknown",
        "descr": "descr-unknown",
        "order": "order-string",
        "shape": "shape-string shape-negative",
        "size": "data-short",
    },
    "torch": {
        "zip": "no-directory!",
        "pickle present": "pickle-absent!",
        "pickle whole": "pickle-cut!",
        "version": "version-absent version-too-new",
        "byteorder": "byteorder-unknown",
        "storage present": "storage-absent",
        "storage size": "storage-short storage-long",
        "mapping": "root-list!",
    },
}
# What the reference readers take although the format forbids it.
LIBRARY_TAKES = {
    "safetensors": "",
    "npz": "magic",
    "torch": "",
    "gguf": "offset-wraps key-empty offset-unaligned overlap tensor-count-high no-architecture no-family-key",
}
# What the package reads although it is a fault: the tensors are beyond doubt, and so is every case made from them.
PACKAGE_TAKES = {
    "shards": "shard-unlisted tensor-gone",
    "ftw": "integer-overflow nan infinity minus-infinity float-overflow shape-empty-huge bank-both-ways "
    "bank-rows bank-layer-absent",
    "gguf": "key-empty no-architecture no-family-key",
    "torch": "root-list",
}


def stored_sample(sample, tmp_path):
    return Layout.read(make(sample, tmp_path).parent).format


def faults(stored, tmp_path, groups=("header", "index")):
    return [(name.partition("/")[2], file) for name, _, file in cases(stored, groups, tmp_path)]


def takes(read, *arguments, refusal=Exception):
    try:
        read(*arguments)
    except refusal:
        return False
    return True


@pytest.mark.parametrize("sample", STOPPED_BY)
def test_each_fault_is_stopped_by_one_check(sample, tmp_path):
    read = getattr(checked_readers, f"read_{sample.partition('-')[0]}")
    stored = stored_sample(sample, tmp_path)
    expected = {fault.rstrip("!"): (check, fault) for check, row in STOPPED_BY[sample].items() for fault in row.split()}
    assert expected.keys() == {rule.name for group in ("header", "index") for rule in stored.rules.get(group, ())}
    for fault, file in faults(stored, tmp_path, [group for group in ("header", "index") if group in stored.rules]):
        with pytest.raises(Refused) as refusal:
            read(checks(), file)
        check = refusal.value.args[0]
        assert (check, fault + ("" if takes(read, checks(lacking=check), file) else "!")) == expected[fault]


@pytest.mark.parametrize("sample", STOPPED_BY)
def test_the_sample_gives_every_fault_with_an_id_of_its_own(sample, tmp_path):
    stored = stored_sample(sample, tmp_path)
    for group in stored.rules.keys() & {"header", "index"}:
        assert {rule.name for rule, _ in stored.edits(group)} == {rule.name for rule in stored.rules[group]}
    for group in ("header", "index", "valid", "forms", "contents"):
        ids = [(rule.name, edit.target) for rule, edit in stored.edits(group)]
        assert len(ids) == len(set(ids))


@pytest.mark.parametrize("sample", ["shards", "ftw-one-shard", "gguf", "npz-deflated"])
def test_the_full_reader_refuses_every_fault_of_other_samples(sample, tmp_path):
    read = getattr(checked_readers, f"read_{sample.partition('-')[0]}")
    found = faults(stored_sample(sample, tmp_path), tmp_path)
    assert len(found) > 12
    assert [fault for fault, file in found if takes(read, checks(), file, refusal=Refused)] == []


@pytest.mark.parametrize("sample", [*STOPPED_BY, "ftw-one-shard", "gguf", "npz-deflated"])
def test_the_full_reader_takes_every_variant(sample, tmp_path):
    read = getattr(checked_readers, f"read_{sample.partition('-')[0]}")
    stored = stored_sample(sample, tmp_path)
    variants = faults(stored, tmp_path, ["valid"])
    assert len(variants) > 3
    for variant, file in variants:
        assert read(checks(), file) == read(checks(), stored.file), variant


@pytest.mark.parametrize("sample", LIBRARY_TAKES)
def test_the_real_library_refuses_the_faults(sample, tmp_path):
    found = faults(stored_sample(sample, tmp_path), tmp_path)
    assert {fault for fault, file in found if takes(SAMPLES[sample][1], file)} == set(LIBRARY_TAKES[sample].split())


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_fault_given_as_the_valid_checkpoint_is_a_clear_error(sample, tmp_path):
    stored = stored_sample(sample, tmp_path)
    allowed = PACKAGE_TAKES.get(sample.replace("torch-shards", "shards").partition("-")[0], "").split()
    for fault, file in faults(stored, tmp_path):
        if takes(Layout.read, file.parent, refusal=CheckpointError):
            assert fault in allowed or not Layout.read(file.parent).format.tensors, fault  # or it is left unparsed


@pytest.mark.parametrize("tensors", [{}, {"empty": (2, 0)}, {"scalar": ()}, {"one": (3, 5)}], ids=str)
@pytest.mark.parametrize("sample", ["safetensors", "ftw", "gguf", "npz"])
def test_the_smallest_checkpoints_get_only_cases_that_are_right(sample, tensors, tmp_path):
    if sample == "npz" and not tensors:
        tensors = {"one": (1,)}  # an archive with no member is in no format
    draft = Checkpoint.read(make(sample, tmp_path).parent)
    draft.tensors = Checkpoint.synthetic(tensors=tensors).tensors
    stored = Layout.read(draft.write(tmp_path / "small")).format
    read = getattr(checked_readers, f"read_{sample}")
    assert [fault for fault, file in faults(stored, tmp_path) if takes(read, checks(), file)] == []
    for variant, file in faults(stored, tmp_path, ["valid"]):
        assert read(checks(), file) == read(checks(), stored.file), variant


def test_a_shard_name_leads_nowhere_but_into_the_case(tmp_path):
    leaving = set()
    for fault, file in faults(stored_sample("ftw", tmp_path), tmp_path):
        for name in re.findall(r'"file": (".*?")', file.read_text(errors="replace")):
            target = Path(os.path.normpath(file.parent / json.loads(name).replace("\\", "/")))
            assert target.is_relative_to(file.parent.parent)
            if not target.is_relative_to(file.parent):
                leaving.add(fault)
    assert leaving == {"name-parent", "name-dot-dot"}
