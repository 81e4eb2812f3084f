import os

import pytest
from guard_projects import needs_posix, write

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.support.outputs import check_output_file, check_output_folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    names = ["valid/config.json", "valid/model.safetensors", "lone/gan.pt", "shared/unet/config.json", "blobs/a.json"]
    write(tmp_path, {**dict.fromkeys(names, ""), "empty.json": "", "ours.json": "ours", "theirs.json": "theirs"})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def check(root, output, checkpoint="valid"):
    check_output_file(root / output, "a report", lambda content: content == b"ours", [root / checkpoint])


@pytest.mark.parametrize("output", ["new.json", "new/deep/new.json", "empty.json", "ours.json", "valid2/a.json"])
def test_only_a_new_or_empty_file_or_an_earlier_output_is_replaced(root, output):
    check(root, output)
    for other, words in {"theirs.json": "is not a report", "lone": "is not a report", "ours.json/a": "folder"}.items():
        with pytest.raises(SettingsError, match=words):
            check(root, other)


@needs_posix
@pytest.mark.parametrize(
    "output",
    ["valid/new.json", "lone/../valid/a/b", "alias/new.json", "dangling", "hard.json", "shared/unet/a", "blobs/a.json"],
)
def test_nothing_is_written_into_a_checkpoint_by_any_way(root, output):
    links = {"alias": "valid", "dangling": "valid/new", "valid/unet": "shared/unet", "valid/a.json": "blobs/a.json"}
    for link, target in {**links, "valid/up": "."}.items():
        os.symlink(root / target, link)
    os.link("valid/config.json", "hard.json")
    check(root, "new.json")
    with pytest.raises(SettingsError, match="over or into"):
        check(root, output)
    with pytest.raises(SettingsError, match="over or into"):
        check_output_folder(root / output, [root / "valid"])


def test_a_file_of_weights_protects_its_folder_if_that_has_a_config_and_is_not_the_working_one(root, monkeypatch):
    check(root, "lone/new.json", "lone/gan.pt")
    with pytest.raises(SettingsError, match="over or into"):
        check(root, "valid/new.json", "valid/model.safetensors")
    monkeypatch.chdir("valid")
    check(root, "valid/new.json", "valid/model.safetensors")
