"""What the markers' `cases` and `groups` choose, and what a run with all groups gives."""

import small_zoo
from small_zoo import GROW_EMBED

NORMAL_ONLY = "--ckptguard-mode=normal"
BOTH_MARKERS = "malformed_checkpoints\n@pytest.mark.valid_variants"


def test_cases_make_a_few_items_that_pass(project):
    small_zoo.create(project, f"malformed_checkpoints(cases=[{GROW_EMBED!r}, 'tensor-missing/*:norm.*'])")
    result = project.run_with_report(NORMAL_ONLY)
    assert result.outcomes == {"test_load[ant-tensor-shape]": "passed", "test_load[ant-tensor-missing]": "passed"}
    assert result.verdicts() == {GROW_EMBED: "rejected", "tensor-missing/tensor:norm.weight": "rejected"}


def test_each_pattern_of_cases_must_match(project):
    small_zoo.create(project, f"malformed_checkpoints(cases=[{GROW_EMBED!r}, 'tensor-shape/*:ghost'])")
    assert "'tensor-shape/*:ghost' in `cases` matches no case" in project.run(NORMAL_ONLY).texts["settings"]


def test_a_fixture_with_the_name_of_a_group_takes_its_place(project):
    small_zoo.create(project)
    fixture = "import pytest\n@pytest.fixture\ndef forms(draft_checkpoint):\n"
    fixture += "    del draft_checkpoint.tensors['norm.weight']\n    return draft_checkpoint\n"
    project.write({"tests/conftest.py": fixture})
    small_zoo.write_test(project, "malformed_checkpoints(groups=[], fixtures='forms')")
    assert project.run_with_report(NORMAL_ONLY).verdicts() == {"forms/fixture": "rejected"}


def test_the_setting_edition_changes_no_case_and_is_said_to_be_needless(project):
    small_zoo.create(project, BOTH_MARKERS)
    first = project.run_with_report(NORMAL_ONLY)
    assert "`edition`" not in first.output
    project.write({"ckptguard.toml": small_zoo.SETTINGS + "edition = 1"})
    second = project.run_with_report(NORMAL_ONLY)
    assert first.verdicts() == second.verdicts()
    assert any(case.startswith("forms/") for case in first.verdicts())
    assert second.output.count("`edition` has no effect, and can be deleted") == 1
    parts = {part["path"]: part for part in second.report["parts"]}
    assert parts.keys() == {"config.json", "model.safetensors"}
    assert all(part["cases"] and part["test"] == "tests/test_zoo.py::test_load" for part in parts.values())


def test_a_form_that_loaded_when_the_baseline_was_recorded_may_not_be_declined(project):
    small_zoo.create(project, "valid_variants(cases=['forms/dtype:*', 'forms/sharded*'])")
    before = project.run_with_report(NORMAL_ONLY, "--ckptguard-update-baseline")
    assert {"loaded", "declined"} <= set(before.verdicts().values())
    assert project.run(NORMAL_ONLY).outcomes == {"test_load[ant-forms]": "passed"}

    refusal = "if tensors['norm.weight'].dtype != 'float32': raise ValueError\n    shapes = "
    project.replace("src/zoo.py", "shapes = ", refusal)
    after = project.run_with_report(NORMAL_ONLY)
    gaps = [case for case in after.report["cases"] if case["gap"]]
    assert after.code == 1
    assert {(before.verdicts()[case["case"]], case["verdict"]) for case in gaps} == {("loaded", "declined")}
    project.run(NORMAL_ONLY, "--ckptguard-update-baseline")
    assert project.run(NORMAL_ONLY).code == 0


def test_a_reference_must_load_and_one_past_a_limit_is_not_accused(project):
    small_zoo.create(project, "valid_variants(groups='references')", "timeout = 2\nreferences = 'refs/{family}/*'")
    for name, size in {"good": 5, "refused": 6, "slow": 7}.items():
        tensors = {small_zoo.EMBED: (size, 16), small_zoo.NORM: (16,)}
        small_zoo.Checkpoint.synthetic({"vocab_size": size, "hidden_size": 16}, tensors).write(
            project.path / "refs/ant" / name
        )
    small_zoo.check_shapes_with(project, "import time; time.sleep(60 * (7 in actual)); 1 / (6 not in actual)")
    result = project.run_with_report(NORMAL_ONLY)
    verdicts = {"good": "loaded", "refused": "refused", "slow": "skipped"}
    assert result.verdicts() == {f"references/load:{name}": verdict for name, verdict in verdicts.items()}
    assert "`timeout`" in result.case("references/load:slow")["detail"]


def test_a_first_run_is_short_and_junit_still_has_each_reason(project):
    small_zoo.create(project, BOTH_MARKERS, families=[f"family{number}" for number in range(4)])
    small_zoo.write_test(
        project, BOTH_MARKERS, "print('noise'); return zoo.load_file(checkpoint / 'model.safetensors')"
    )
    result = project.run_with_report("--junitxml=junit.xml")
    failed = len(result.named("failed"))
    assert failed > 30
    assert len(result.output.splitlines()) <= 150
    assert f"{failed} failed" in result.output.splitlines()[-1]
    assert project.read("junit.xml").count('<failure message="Failed: ') == failed
    assert all(case["where"] for case in result.report["cases"] if case["gap"])


def test_extend_fail_on_adds_to_the_verdicts_that_fail(project):
    small_zoo.create(project, settings="extend-fail-on = 'vague'")
    small_zoo.check_shapes_with(project, "if len(shape) == 2 and actual != shape: raise ValueError('no')")
    report = project.run_with_report(NORMAL_ONLY).report
    assert {case["verdict"] for case in report["cases"] if case["gap"]} == {"vague", "accepted"}


def test_a_control_of_which_the_loader_uses_little_is_told_even_with_a_baseline(project):
    small_zoo.create(project, extra={f"unread_{name}.weight": (3,) for name in "abc"})
    project.run(NORMAL_ONLY, "--ckptguard-update-baseline")
    result = project.run(NORMAL_ONLY)
    assert (result.code, "uses only 2 of the 5 tensors" in " ".join(result.output.split())) == (0, True)


def test_a_part_that_another_test_damages_is_not_listed_as_unchecked(project):
    small_zoo.create(project, "malformed_checkpoints(groups='config')")
    other = project.read("tests/test_zoo.py").replace("groups='config'", "groups='tensor-missing'")
    project.write({"tests/test_other.py": other})
    result = project.run_with_report(NORMAL_ONLY)
    assert sorted(part["path"] for part in result.report["parts"]) == ["config.json", "model.safetensors"]
    assert "no case for" not in result.output
