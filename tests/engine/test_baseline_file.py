import pytest

from pytest_ckptguard.baseline import Baseline, BaselineKey
from pytest_ckptguard.errors import BaselineError
from pytest_ckptguard.patterns import matches, may_match_in
from pytest_ckptguard.results import Finding

VERSION_1 = """{
 "version": 1,
 "guard": {
  "src/a.py": {
   "load": [
    "assert: x"
   ]
  }
 },
 "cases": {
  "tests/test_a.py::test_load": {
   "ant": {
    "config/zero:vocab_size": "accepted",
    "file/empty:modèle": {"normal": "assert", "optimized": "accepted"}
   }
  }
 }
}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "baseline.json").write_text(VERSION_1, encoding="utf-8")
    return tmp_path / "baseline.json"


@pytest.mark.parametrize("saved", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n")])
def test_version_1_opens_whole_and_is_written_back_the_same(file, saved):
    file.write_bytes(saved.encode())
    baseline = Baseline.read(file)
    assert baseline.gaps[BaselineKey("tests/test_a.py::test_load", "ant", "file", "normal")] == {
        "file/empty:modèle": "assert"
    }
    baseline.write(file)
    assert file.read_bytes() == VERSION_1.encode()


@pytest.mark.parametrize(
    "damage",
    [("{", "["), ('"accepted",', '"fine",'), ('"normal"', '"fast"'), ('"assert: x"', "1"), ('"guard"', '"cases"')],
)
def test_damage_is_an_error(file, damage):
    file.write_text(VERSION_1.replace(*damage, 1), encoding="utf-8")
    with pytest.raises(BaselineError, match="is damaged"):
        Baseline.read(file)


def test_the_entries_of_a_file_that_cannot_be_read_are_neither_fixed_nor_dropped(file):
    baseline = Baseline.read(file)
    unreadable = [Finding("src/a.py", 1, "unreadable", None, key="content 0")]
    assert baseline.compare_findings(unreadable, lambda _: True)[1] == []
    baseline.replace_findings(unreadable)
    assert sorted(known.entry for known in baseline.findings) == ["assert: x", "unreadable: content 0"]


def test_only_star_and_question_mark_are_special_in_a_pattern():
    assert matches("config/*:layers[?]", "config/zero:layers[0]")
    assert not matches("config/zero:a.b", "config/zero:a_b")
    groups = ("tensor-shape", "config", "config-absent")
    assert [may_match_in("config/*", group) for group in groups] == [False, True, False]
    assert [may_match_in("conf*:x", group) for group in groups] == [False, True, True]
