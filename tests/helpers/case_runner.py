"""Running cases as a worker does, without pytest in between."""

import os
import tempfile
from functools import cache
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.support.scratch import remove_tree

NEED_TRANSFORMERS = {
    *("default-omitted", "default-null", "nested-token-ids", "no-rope-scaling", "prefix", "padded-heads"),
    *("tie", "tied-head-differs", "untied-head-absent"),
}


def fresh(parent):
    return Path(tempfile.mkdtemp(dir=parent))


def copy_of(valid, tmp_path, size_limit=1024):
    return CaseWorkspace.of(valid, fresh(tmp_path), size_limit)


def synthetic(tmp_path, config, tensors):
    return copy_of(Checkpoint.synthetic(config, tensors), tmp_path)


def cases_of(copy, *groups, exhaustive=False):
    return {case.id: case for group in groups for case in plan(copy, group, exhaustive).cases}


def outcome(copy, write, load, tmp_path):
    """What ``load`` returns or raises; CannotBuild where this machine cannot write the case."""
    folder = fresh(tmp_path)
    try:
        try:
            path = write(folder)
        except CannotBuild as error:
            return error
        try:
            return load(path)
        except Exception as error:
            return error
    finally:
        copy.restore()
        remove_tree(folder)


@cache
def can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("nothing")
        except OSError:
            return False
    return True


def may_be_unbuilt(case_id, reason=""):
    """Whether this system cannot write the case, or ``reason`` says that transformers does not confirm it."""
    fault = case_id.partition("/")[2]
    if fault == "read-only":
        return not hasattr(os, "geteuid") or os.geteuid() == 0  # Wine does not tell that it runs as root
    if "transformers" in str(reason) and fault.partition(":")[0] in NEED_TRANSFORMERS:
        return True
    return not can_link() and ("link" in fault or "dangling" in fault)


def outcomes(copy, cases, load, tmp_path):
    """The outcome of each case, by id. Only those that ``may_be_unbuilt`` can be left out."""
    found = {case.id: outcome(copy, case.write, load, tmp_path) for case in cases}
    unbuilt = {case_id: result for case_id, result in found.items() if isinstance(result, CannotBuild)}
    assert {case_id: why for case_id, why in unbuilt.items() if not may_be_unbuilt(case_id, why)} == {}
    assert len(found) > len(unbuilt)
    return {case_id: result for case_id, result in found.items() if case_id not in unbuilt}


def accepted(copy, cases, load, tmp_path):
    return {case.id for case in cases if not isinstance(outcome(copy, case.write, load, tmp_path), Exception)}
