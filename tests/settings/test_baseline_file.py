import shutil
import subprocess
import threading
import time

import pytest

from pytest_ckptguard.errors import BaselineError
from pytest_ckptguard.settings.baseline import Baseline, BaselineKey, KnownFinding
from pytest_ckptguard.support.patterns import matches, may_match_in
from pytest_ckptguard.support.results import Finding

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
    unreadable = [Finding("src/a.py", 1, "unreadable", None)]
    assert baseline.compare_findings(unreadable, lambda _: True)[1] == []
    baseline.replace_findings(unreadable)
    assert sorted(known.entry for known in baseline.findings) == ["assert: x"]


def test_only_star_and_question_mark_are_special_in_a_pattern():
    assert matches("config/*:layers[?]", "config/zero:layers[0]")
    assert not matches("config/zero:a.b", "config/zero:a_b")
    groups = ("tensor-shape", "config", "config-absent")
    assert [may_match_in("config/*", group) for group in groups] == [False, True, False]
    assert [may_match_in("conf*:x", group) for group in groups] == [False, True, True]


def test_an_unreadable_file_that_an_earlier_release_recorded_is_not_known(file):
    file.write_text(VERSION_1.replace("assert: x", "unreadable: content 0"), encoding="utf-8")
    unreadable = [Finding("src/a.py", 1, "unreadable", None, key="content 0")]
    with Baseline.updating(file) as baseline:
        assert baseline.compare_findings(unreadable, lambda _: True) == (unreadable, [])
        baseline.replace_findings(unreadable)
    assert "unreadable" not in file.read_text(encoding="utf-8")


def test_an_installed_file_is_known_by_its_module_also_in_an_earlier_baseline(file):
    file.write_text(VERSION_1.replace("src/a.py", "../lib/python3.10/site-packages/zoo/a.py"), encoding="utf-8")
    found = Finding(".venv/Lib/site-packages/zoo/a.py", 1, "assert", "load", key="x")
    with Baseline.updating(file) as baseline:
        assert baseline.compare_findings([found], lambda _: True) == ([found._replace(known=True)], [])
    assert file.read_text(encoding="utf-8") == VERSION_1.replace("src/a.py", "zoo.a")


def test_version_2_is_written_only_while_there_are_forms(file):
    key = BaselineKey("test", "ant", "forms", "normal")
    forms = {"forms/prefix": "loaded", "forms/bfloat16": "declined"}
    with Baseline.updating(file) as baseline:
        baseline.gaps[key] = forms
    assert '"version": 2' in file.read_text(encoding="utf-8")
    with Baseline.updating(file) as baseline:
        assert baseline.gaps.pop(key) == forms
    assert file.read_bytes() == VERSION_1.encode()


def test_a_file_that_records_options_has_version_3(file):
    key = BaselineKey("tests/test_a.py::test_load", "ant", "options", "normal")
    with Baseline.updating(file) as baseline:
        baseline.gaps[key] = {"options/mlp_bias:true": "loaded"}
    assert '"version": 3' in file.read_text(encoding="utf-8")
    assert Baseline.read(file).gaps[key] == {"options/mlp_bias:true": "loaded"}


def test_a_newer_version_is_left_as_it_is(file):
    file.write_text('{"version": 4}')
    with pytest.raises(BaselineError, match="upgrade pytest-ckptguard"), Baseline.updating(file):
        pass
    assert [path.read_text() for path in file.parent.iterdir()] == ['{"version": 4}']


def add_family(path, family):
    with Baseline.updating(path) as baseline:
        time.sleep(0.02)  # long enough for another update to read the file, if it were not locked out
        baseline.findings[KnownFinding(f"src/{family}.py", "load", "assert: x")] = 2
        for mode in ("normal", "optimized"):
            key = BaselineKey("tests/test_a.py::test_load", family, "file", mode)
            baseline.gaps[key] = {"file/empty": "accepted", f"file/absent:{family}": "incidental", "file/z": "hung"}


@pytest.fixture
def with_both_families(file, tmp_path_factory):
    path = shutil.copy(file, tmp_path_factory.mktemp("both") / file.name)
    for family in ("bee", "cat"):
        add_family(path, family)
    return path.read_bytes()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("style", [[], ["--diff3"]])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_an_update_reads_both_sides_of_a_merge_conflict(file, with_both_families, style, line_end):
    base, theirs = (shutil.copy(file, file.with_name(name)) for name in ("base", "theirs"))
    add_family(file, "bee")
    add_family(theirs, "cat")
    assert subprocess.run(["git", "merge-file", *style, file, base, theirs]).returncode > 0
    file.write_bytes(file.read_bytes().replace(b"\n", line_end))
    with pytest.raises(BaselineError, match=r"merge conflict\. Run `pytest --ckptguard-update-baseline`"):
        Baseline.read(file)
    with Baseline.updating(file):
        pass
    assert file.read_bytes() == with_both_families


def test_two_updates_at_once_both_survive(file, with_both_families):
    threads = [threading.Thread(target=add_family, args=(file, family)) for family in ("bee", "cat")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [path.read_bytes() for path in file.parent.iterdir()] == [with_both_families]
