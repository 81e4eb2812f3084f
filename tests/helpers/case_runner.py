"""Running cases as a worker does, without pytest in between."""

import tempfile
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.support.scratch import remove_tree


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


def outcomes(copy, cases, load, tmp_path):
    """The outcome of each case that this machine can write, by id. Most must be written."""
    found = {case.id: outcome(copy, case.write, load, tmp_path) for case in cases}
    built = {case_id: result for case_id, result in found.items() if not isinstance(result, CannotBuild)}
    assert len(built) > 0.6 * len(found), f"too many cases cannot be built: {found.keys() - built.keys()}"
    return built


def accepted(copy, cases, load, tmp_path):
    return {case.id for case in cases if not isinstance(outcome(copy, case.write, load, tmp_path), Exception)}
