import re
import shlex
import shutil
import subprocess
import textwrap

import pytest
from example_runs import EXAMPLES, ROOT, copy_of, run_pytest, run_python

FAMILIES = {"bert", "gpt2", "llama", "nemotron_h"}
OVERSIZED = "tensor-shape/grow-first:embed.weight"


def test_model_zoo_passes_every_case_from_the_repository_root(tmp_path):
    run = run_pytest(ROOT, tmp_path, "-p", "ckptguard", "examples/model_zoo", "-rp")
    assert run.code == 0, run.output
    assert {"rejected", "loaded"} <= run.verdicts() <= {"rejected", "loaded", "declined", "skipped"}
    groups = ["tensor-shape", "tensor-missing", "config", "file", "header", "index", "valid", "forms"]
    groups += ["tensor-dtype", "tensor-values", "unmerged_adapter"]
    assert {(case["family"], case["group"], case["mode"]) for case in run.report["cases"]} >= {
        (family, group, mode) for family in FAMILIES for group in groups for mode in ("normal", "optimized")
    }
    assert run.verdicts(group="references") == {"loaded"}
    assert {item["outcome"] for item in run.report["items"]} - {"skipped"} == {"passed"}
    assert "Source guard: no findings" in run.output
    assert re.search(r"PASSED \S+test_an_oversized_embedding_is_named\[llama\]\[-O\]", run.output)


def test_model_zoo_goes_from_gaps_to_none_by_the_steps_of_its_readme(tmp_path):
    zoo = copy_of("model_zoo", tmp_path)
    source = zoo / "src" / "zoo" / "__init__.py"
    guarded = source.read_text()
    [line] = re.findall("```python\n(.*?)```", (zoo / "README.md").read_text("utf-8"), re.DOTALL)
    source.write_text(guarded.replace(line, ""))
    shutil.rmtree(zoo / "src" / "zoo" / "contracts")
    selection = ("-k", "bert and (tensor-shape or config or references) and not values", "--ckptguard-mode=normal")
    first = run_pytest(zoo, tmp_path, *selection, autoload=True)
    assert first.code == 1
    assert "accepted" in first.verdicts()

    for command in (
        ["learn", "--no-transformers", "bert"],
        ["learn", "--accept", "bert"],
        ["vendor", "src/zoo/_validator"],
    ):
        done = run_python(zoo, "-m", "pytest_ckptguard", *command)
        assert done.returncode == 0, done.stdout
    source.write_text(guarded.replace("pytest_ckptguard.validator", "zoo._validator"))
    last = run_pytest(zoo, tmp_path, *selection)
    assert last.code == 0, last.output
    assert last.verdicts() - {"skipped"} == {"rejected", "loaded"}


def test_sharded_index_passes_every_case(tmp_path):
    run = run_pytest(copy_of("sharded_index", tmp_path), tmp_path)
    assert run.code == 0, run.output
    assert run.verdicts() - {"skipped"} == {"rejected", "loaded"}
    assert run.every("group") == {"tensor-shape", "tensor-missing", "file", "index", "valid", "contents"}
    assert run.every("mode") == {"normal", "optimized"}


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("unguarded")
    folder = copy_of("unguarded", scratch)
    return folder, run_pytest(folder, scratch)


def test_unguarded_shows_an_assert_and_a_missing_check(unguarded):
    _, run = unguarded
    assert run.code == 1
    assert [(found["path"], found["rule"]) for found in run.report["guard"]] == [("loader.py", "assert")]
    assert run.verdicts(case=OVERSIZED, mode="normal") == {"assert"}
    assert run.verdicts(case=OVERSIZED, mode="optimized") == {"accepted"}
    assert run.verdicts(case="tensor-shape/grow-first:norm.weight") == {"accepted"}
    assert run.verdicts(group="tensor-missing") == {"rejected"}


def test_the_docs_show_the_summary_that_unguarded_prints(unguarded):
    [summary] = re.findall("```text\n(.*?)```", (ROOT / "docs" / "reports.md").read_text("utf-8"), re.DOTALL)
    printed = unguarded[1].output.replace("python -m pytest", "pytest").replace(" -p no:cacheprovider", "")
    assert summary.replace('"', "'") in printed.replace('"', "'")  # Windows has other quotes


def test_the_command_in_the_summary_reruns_one_case(unguarded, tmp_path):
    folder, run = unguarded
    command = run.output.partition("    rerun ")[2].splitlines()[0]
    rerun = run_pytest(folder, tmp_path, *shlex.split(command.partition("pytest ")[2]))
    assert rerun.code == 1
    assert len(rerun.report["cases"]) == 1


def test_unguarded_passes_once_mended_as_its_readme_says(tmp_path):
    folder = copy_of("unguarded", tmp_path)
    run_python(folder, "-m", "pytest_ckptguard", "fix")
    [check] = re.findall("```python\n(.*?) *```", (folder / "README.md").read_text("utf-8"), re.DOTALL)
    loader = folder / "loader.py"
    loader.write_text(loader.read_text().replace("    return", textwrap.indent(check, "  ") + "    return"))
    run = run_pytest(folder, tmp_path)
    assert run.code == 0, run.output
    assert run.verdicts() == {"rejected"}


def test_the_workflows_command_writes_both_reports(tmp_path):
    workflow = (EXAMPLES / "github-actions.yml").read_text("utf-8")
    command = re.search("python -m pytest (.+?)\n\n", workflow, re.DOTALL)[1]
    assert "mode: [normal, optimized]" in workflow
    folder = copy_of("unguarded", tmp_path)
    run = run_pytest(folder, tmp_path, *command.replace("${{ matrix.mode }}", "optimized").split())
    assert run.every("mode") == {"optimized"}
    assert "`loader.py:17`" in (folder / "ckptguard.md").read_text("utf-8")
    assert "loader.py:17" in (folder / "ckptguard.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflow_passes_actionlint():
    workflows = [EXAMPLES / "github-actions.yml", ROOT / ".github/workflows/tests.yml"]
    done = subprocess.run(["actionlint", *workflows], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
