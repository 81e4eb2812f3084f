import subprocess
import sys

import pytest
from guard_projects import write

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.parse import load_settings


def settings_of(root, content, name="ckptguard.toml"):
    write(root, {name: content})
    return load_settings([], root)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "head"), [("ckptguard.toml", ""), ("pyproject.toml", "[tool.ckptguard]\r\n")])
def test_settings_as_people_write_them(tmp_path, encoding, name, head):
    text = head + "boundary = 'src\\zoo\\*.py'\r\nfail_on = 'vague'\r\nfamilies = './src/*/é.py'\r\n"
    settings = settings_of(tmp_path, text.encode(encoding), name)
    assert (settings.boundary, settings.fail_on, settings.families) == (("src/zoo/*.py",), ("vague",), "src/*/é.py")


def test_a_family_replaces_errors_and_adds_to_ignore(tmp_path):
    text = """
        checkpoints = "c/{family}"
        ignore = {"a*" = "one"}
        per-family.bert = {errors = "zoo.Bad", ignore = {"b*" = "two"}, checkpoints = "other"}
    """
    settings = settings_of(tmp_path, text)
    assert (settings.errors_for("bert"), settings.errors_for("gpt")) == (("zoo.Bad",), ("ValueError",))
    assert settings.ignore_for("bert") == {"a*": "one", "b*": "two"}
    assert [settings.checkpoint_path(name) for name in ("bert", "gpt")] == [tmp_path / "other", tmp_path / "c/gpt"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("boundry = 'a'", "unknown key 'boundry'; did you mean 'boundary'?"),
        ("per-family.a.skipp = 'x'", "unknown key 'per-family.a.skipp'; did you mean 'skip'?"),
        ("boundary = 3", "'boundary' must be a string or a list of strings, not 3"),
        ("boundary = []", "'boundary' must be a list with at least one entry"),
        ("exclude = 'a'", "no 'boundary'"),
        ("timeout = true", "'timeout' must be a number above zero"),
        ("timeout = nan", "'timeout' must be a number above zero"),
        ("memory-limit = '4G'", "'memory-limit' must be a number"),
        ("fail-on = 'acepted'", "did you mean 'accepted'?"),
        ("fail-on = 'vague'\nfail_on = 'vague'", "'fail-on' is given twice"),
        ("errors = 'Bad'", "'errors' must be built-in exceptions or dotted names"),
        ("ignore = ['a']", "'ignore' must be a table"),
        ("ignore = {a = ''}", "'ignore.a' must be a reason"),
        ("per-family.a.skip = true", "'per-family.a.skip' must be a reason"),
        ("checkpoints = 'c/{name}'", "only placeholder is {family}"),
        ("families = ['a/*', 'b']", "a list of names or one glob"),
        ('boundary = "src\\new.py"', "write / or use 'single quotes'"),
        ('boundary = "src\\zoo.py"', "write / or use 'single quotes'"),
        ("boundary = [", "is not valid TOML"),
        (b"boundary = '\xe9'", "is not UTF-8"),
        ("[tool.ckptguard]\nboundary = 'a'", "the keys go at the top level"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_file_and_the_key(tmp_path, content, words):
    with pytest.raises(SettingsError) as failure:
        settings_of(tmp_path, content)
    assert str(failure.value).startswith(f"{tmp_path / 'ckptguard.toml'}: ")
    assert words in str(failure.value)


@pytest.mark.parametrize("table", ["tool.pytest-ckptguard", "tool.CkptGuard", "tools.ckptguard", "ckptguard"])
def test_settings_under_a_near_miss_are_not_ignored(tmp_path, table):
    with pytest.raises(SettingsError, match=r"did you mean \[tool.ckptguard\]"):
        settings_of(tmp_path, f"[{table}]\nboundary = 'a'", "pyproject.toml")


def test_the_nearest_file_with_settings_wins(tmp_path):
    write(
        tmp_path,
        {
            "ckptguard.toml": "",
            "a/pyproject.toml": "[tool.ckptguard]",
            "b/pyproject.toml": "[project]\ndependencies = ['pytest-ckptguard']",
        },
    )
    assert load_settings([tmp_path / "a/test_x.py"], tmp_path).file == tmp_path / "a/pyproject.toml"
    assert load_settings([], tmp_path / "b").file == tmp_path / "ckptguard.toml"
    with pytest.raises(SettingsError, match="different ckptguard settings"):
        load_settings([tmp_path / "a", tmp_path / "b"], tmp_path)


def test_two_files_in_one_folder_are_an_error(tmp_path):
    write(tmp_path, {"pyproject.toml": "[tool.ckptguard]"})
    with pytest.raises(SettingsError, match="both hold settings"):
        settings_of(tmp_path, "")


def test_looking_for_settings_that_are_absent_imports_little(tmp_path):
    write(tmp_path, {"pyproject.toml": "[project]"})
    code = """if True:
        import pathlib, sys
        from pytest_ckptguard.settings.locate import find_settings_file
        find_settings_file([], pathlib.Path.cwd())
        print(*sys.modules)
    """
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "pytest_ckptguard.settings.locate" in modules
    assert not {"tomllib", "tomli", "pytest_ckptguard.settings.parse", "pytest_ckptguard.guard"} & set(modules)
