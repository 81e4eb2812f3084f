"""A checkpoint of many files is kept between cases, and each case still has exactly its own files."""

import os

import numpy as np
import pytest
from case_runner import copy_of
from part_runs import arrays, write_files

from pytest_ckptguard.formats.content import DANGLING_LINK, Folder

FILES = {
    f"part{n}/{name}": content
    for n in range(7)
    for name, content in {"config.json": {"width": n}, "model.safetensors": arrays(n, weight=(3, 2))}.items()
}


def contents(root):
    return {path.relative_to(root).as_posix(): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def write_through_a_mapping(root):
    np.memmap(root / "part3/model.safetensors", mode="r+")[-1] ^= 1


def rewrite_in_place(root):
    with open(root / "part3/config.json", "r+b") as file:
        file.write(b"[")


LOADERS = {
    "reads": contents,
    "rewrites": rewrite_in_place,
    "maps": write_through_a_mapping,
    "deletes": lambda root: os.remove(root / "part3/config.json"),
    "adds": lambda root: (root / "part3/cache").write_text(""),
    "adds at the root": lambda root: (root / "cache").mkdir(),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_nothing_of_one_case_or_of_its_loader_reaches_the_next(tmp_path, loader):
    valid = write_files(tmp_path / "valid", FILES)
    workspace = copy_of(valid, tmp_path)
    for changes, shown in [
        ({"part0/config.json": b"junk"}, {"part0/config.json": b"junk"}),
        (
            {"part1/config.json": Folder(), "new/file": b"1"},
            {"part1/config.json": False, "new": False, "new/file": b"1"},
        ),
        ({"part2/config.json": None}, {"part2/config.json": None}),
        *[({"part4/config.json": DANGLING_LINK}, {"part4/config.json": False})] * (os.name == "posix"),
        ({"part5/../blobs/one": b"1"}, {"blobs": False, "blobs/one": b"1"}),
        ({}, {}),
    ]:
        with workspace.case_folder(tmp_path) as folder:
            root = workspace.write(folder, changes)
            assert contents(root) == {
                name: data for name, data in (contents(valid) | shown).items() if data is not None
            }
            LOADERS[loader](root)
