import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_runs import (
    AWKWARD,
    both,
    case,
    crowded_run,
    day_one_run,
    declined,
    green_run,
    harmful_run,
    item,
    option,
    run_of,
)

from pytest_ckptguard.reports.one_family import runs_by_family
from pytest_ckptguard.reports.option_table import option_table
from pytest_ckptguard.reports.remedies import MISSING
from pytest_ckptguard.reports.terminal import summary_lines
from pytest_ckptguard.support.results import OPTIMIZED, Check, Finding, Location, PartResult, Run


def summary(run, width=200):
    return "\n".join(" ".join(line.split()) for line in summary_lines(run, width))


def commands(run):
    """The causes' commands."""
    return [shlex.split(line)[1:] for line in summary_lines(run, 80) if line.startswith("    rerun ")]


def next_command(run):
    *_, purpose, command = summary_lines(run, 80)
    return shlex.split(command) if purpose.startswith("Next, ") else None


def test_a_green_run_takes_a_few_lines():
    assert summary_lines(green_run(), 80) == [
        "2 cases in 1 family  python  python -O",
        "  rejected                1          1",
        "  loaded                  1          1",
        "",
        "Source guard: no findings",
    ]


def test_the_summary_begins_with_a_sentence_for_each_harm():
    assert summary(harmful_run()).partition("\n\n")[0].splitlines() == [
        "Wrong model: 1 valid checkpoint silently becomes another model, and 2 stored tensors are never used.",
        "Accepted: 9 broken checkpoints load, and 3 more are stopped only by an assert.",
        "Crash: 6 checkpoints kill the process, and 7 more make the loader hang.",
        "Refused: 8 valid checkpoints do not load.",
        "Poor error: 9 broken checkpoints fail without a clear refusal.",
        "Unchecked: 10 cases were not checked.",
    ]
    assert summary(day_one_run()).startswith("Accepted: 2 broken checkpoints load, and 1 more is stopped only by an")


def test_the_first_screen_has_the_three_worst_causes_and_says_what_differs():
    screen = "\n".join(summary(harmful_run(), 80).splitlines()[:24])
    assert "1. another form of the model loads as another model" in screen
    assert "diff result['eps'] is 1e-05, not 1e-06" in screen
    assert "3. a check is an assert" in screen


def test_poor_errors_take_a_few_lines_and_offer_the_line_to_paste():
    groups = ("tensor-shape", "tensor-missing", "config", "index", "tokens", "tensor-dtype")
    slips = [case("wrong-error", group=group, error="KeyError") for group in groups]
    run = run_of([*slips, *(each for each in harmful_run().cases if each.verdict == "wrong-error")])
    block = summary(run).partition("Poor errors.")[2].partition("\n\n")[0].splitlines()
    assert len(block) <= 8
    assert block[-1] == 'errors = ["ValueError", "safetensors.SafetensorError"]'
    assert "\nrun m --error safetensors.SafetensorError\n" in summary(run._replace(run_command="run m {options}"))
    assert "errors =" not in summary(run_of(slips))


@pytest.mark.parametrize("verdict", ["changed", "unused", "assert", "crashed", "refused", "wrong-error", "incidental"])
def test_a_fix_that_refuses_nothing_new_asks_for_no_reference(verdict):
    assert "reference" not in summary(run_of([case(verdict)]))


def test_a_wrong_model_comes_before_the_asserts_as_the_next_step():
    run = harmful_run()._replace(guard=day_one_run().guard)
    assert next_command(run)[-1] == "--ckptguard-case=forms/grow-first:changed0"


def test_nobody_is_told_to_fix_an_installed_library():
    path = "../venv/site-packages/lib/core.py"
    run = run_of([case("assert", where=f"{path}:3")], guard=[Finding(path, 3, "assert", "load")])
    assert "ckptguard fix" not in summary(run)
    assert "ckptguard fix a.py" in summary(run_of([case("assert", where="a.py:3")], run_command="ckptguard run"))


def test_a_cause_says_how_many_of_its_cases_load_and_shortens_the_way_to_a_library():
    where = "../../../home/someone/venvs/zoo/lib/python3.11/site-packages/lib/core.py:3"
    text = summary(run_of([case("accepted", where=where), case("incidental", target="b", error="ValueError")]))
    assert "2 cases in llama, of which 1 loads\n" in text
    assert "\nat .../site-packages/lib/core.py:3\n" in text


def test_only_an_assert_that_stopped_a_checkpoint_is_said_to_let_one_load():
    idle = Finding("a.py", 1, "assert", "train")
    text = summary(day_one_run()._replace(guard=[idle, *day_one_run().guard]))
    assert "zoo/llama.py:41: python -O removes this assert, which lets 1 broken checkpoint load\n" in text
    assert "a.py:1: python -O removes this assert\n" in summary(day_one_run()._replace(guard=[idle]))


def test_a_large_run_leaves_pytest_room_for_its_own_lines():
    run = crowded_run(families=2)
    run = run._replace(
        items=[*run.items, *(item(f"f{number}") for number in range(1600))], problems=[], coverage_ran=False
    )
    assert len(summary_lines(run, 80)) + len(run.items) // 73 <= 95
    assert "Not checked" in summary(run, 80)


def test_a_wide_terminal_explains_the_verdicts():
    assert "assert 1 0 only an assert stopped it, and python -O removes asserts" in summary(day_one_run())


def test_a_difference_is_told_by_source_line():
    assert "1 case differs under python -O" in summary(day_one_run())
    assert "1 case at zoo/llama.py:41: an assert stops these; python -O accepts them" in summary(day_one_run())


def test_a_line_with_mixed_differences_does_not_overstate():
    stopped = [case("assert", target=name, site="a.py:1") for name in "xyz"]
    twins = [
        case(verdict, OPTIMIZED, target=name)
        for name, verdict in zip("xyz", ["accepted", "accepted", "hung"], strict=True)
    ]
    assert "2 cases at a.py:1: an assert stops these; python -O accepts them" in summary(run_of(stopped + twins))
    assert "1 case at a.py:1: assert under python, hung under python -O" in summary(run_of(stopped + twins))


def test_a_cause_has_a_count_an_example_a_place_a_remedy_and_a_command():
    text = summary(day_one_run()).replace('"', "'")
    assert "3 gaps, from 2 causes." in text
    assert text.partition("\n2. ")[2].partition("\n\n")[0].splitlines() == [
        "a missing tensor goes unnoticed: 2 cases in bert, llama",
        "e.g. bert: norm.weight has 38 rows, not 37 -> accepted",
        "at zoo/io.py:7",
        f"fix {MISSING.remedy}",
        "rerun pytest -p ckptguard 'tests/test_zoo.py::test_loader[bert-tensor-missing]' "
        "--ckptguard-case=tensor-missing/grow-first:norm.weight",
    ]


def test_a_reference_and_the_validators_lines_follow_the_causes():
    opening = summary(day_one_run()._replace(contracts="zoo/{family}.json")).partition("\n2. ")[2]
    assert opening.index("Add a reference first") < opening.index("The validator is made for 1 of the 2 causes")
    assert "tests/references/bert/NAME.json" in opening
    assert "from pytest_ckptguard.validator import validate" in opening
    assert 'validate(path, f"zoo/{family}.json")' in opening
    assert 'validate(path, "contracts/llama.json")' in summary(run_of(both("accepted")))


def test_a_reader_of_containers_is_asked_for_no_contract():
    text = summary(run_of(both("accepted", group="index")))
    assert "\nvalidate(path)\n" in text
    assert "learn" not in text


def test_a_family_that_has_references_is_not_told_how_to_set_them_up():
    assert "ckptguard snapshot" in summary(run_of(both("accepted")))
    assert "ckptguard snapshot" not in summary(run_of([*both("accepted"), *both("loaded", group="references")]))


@pytest.mark.parametrize("error", ["MalformedCheckpoint", "ProgramRefused"])
def test_the_validator_is_not_offered_to_a_loader_that_has_it_or_to_a_program(error):
    text = summary(run_of([*both("accepted"), *both("rejected", target="b", error=error)]))
    assert "Add a reference first" in text
    assert "validat" not in text


def test_a_loader_that_accepts_everything_is_told_of_the_groups_for_readers():
    cases = [*both("accepted"), *both("accepted", group="tensor-missing")]
    without_config = [item(group="config", outcome="skipped")]
    assert 'groups=["file", "header", "index"]' in summary(run_of(cases, without_config))
    narrowed = run_of(cases, without_config, run_command="ckptguard run m --group config {options} -- cat --group x")
    assert "ckptguard run m --group file --group header --group index --group contents -- cat --group x" in summary(
        narrowed
    )
    assert "knows no model" not in summary(run_of(cases))
    assert "knows no model" not in summary(run_of(both("accepted")))
    assert "knows no model" not in summary(run_of([*cases, *both("rejected", group="config", target="n")]))
    assert "knows no model" in summary(run_of([*cases, *both("rejected", group="config", subject="config/cut")]))


def test_a_tensor_that_two_groups_find_unused_counts_once():
    run = run_of([case("unused"), case("unused", group="tensor-missing", fault="tensor")])
    assert summary(run).startswith("Wrong model: 1 stored tensor is never used.")


def test_an_error_is_given_to_the_family_that_raised_it():
    run = run_of([declined("sharded", "a"), declined("sharded", "b")._replace(error="OSError")])
    assert "\na: KeyError: a has no sharded" in summary(run)


def test_a_familys_view_does_not_hide_that_other_files_have_findings():
    run = run_of(
        [case("accepted", family="a"), case("accepted", family="b")],
        guard=[day_one_run().guard[0]._replace(path="zoo/a.py")],
    )
    assert "no findings in this family's files, and 1 in others" in summary(dict(runs_by_family(run))["b"])


def test_an_option_whose_output_was_not_compared_is_not_called_supported():
    [row] = option_table(run_of([option("loaded", "mlp_bias:true", detail="the added tensors are read")])).rows
    assert row.tally == "1 read and not compared"


def test_a_form_of_which_other_variants_load_names_the_one_that_is_declined():
    cases = [
        case(verdict, group="forms", fault="dtype", target=name)
        for verdict, name in (("loaded", "float16"), ("declined", "float64"))
    ]
    assert "llama: dtype (only float64): " in summary(run_of(cases))


def test_a_loader_that_validates_is_told_of_proposals_and_not_to_begin_again():
    run = run_of([case("accepted"), case("rejected", group="file", error="MalformedCheckpoint")])
    assert "`ckptguard learn --accept`" in " ".join(summary(run).split())
    assert "ckptguard learn" not in commands(run)


def test_a_declined_form_or_option_says_what_it_is_who_publishes_it_and_what_was_raised():
    yarn = option("declined", "rope_type:yarn", error="ValueError", message="no\nyarn", published_by="Qwen")
    run = run_of([declined("bf16", "a"), declined("sharded", "a"), declined("sharded", "b"), yarn])
    assert summary(run).partition("2 forms declined, which is no gap:\n")[2].splitlines()[:8] == [
        "a, b: sharded: the weights are `sharded` (published by Acme)",
        "KeyError: a has no sharded",
        "a: bf16: the weights are `bf16` (published by Acme)",
        "KeyError: a has no bf16",
        "",
        "1 option declined, which is no gap:",
        "llama: rope_type:yarn: `rope_type` is yarn (published by Qwen)",
        "ValueError: no yarn",
    ]
    assert commands(run) == []
    assert "(published by Acme) -> KeyError: a has no bf16" in summary(
        run_of([declined("bf16", "a")._replace(gap=True)])
    )


def test_families_skipped_for_one_reason_share_a_row():
    skipped = [item(name, outcome="skipped", reason=f"{name}: too large") for name in "abcd"]
    assert "4 families: tensor-shape skipped under python: too large\na, b, c, d" in summary(run_of([], skipped))


def test_a_row_does_not_say_of_every_family_what_holds_for_one():
    parts = [PartResult("t", "bert", "a.bin", 0, "never read"), PartResult("t", "t5", "b.bin", 0, "never read")]
    assert "bert, t5: no case for some of a.bin, b.bin: never read" in summary(green_run()._replace(parts=parts))


def test_the_order_of_the_items_does_not_matter():
    run = crowded_run(families=5)
    backwards = sorted(run.cases, key=lambda result: result.test, reverse=True)
    assert summary(run._replace(cases=backwards, items=run.items[::-1])) == summary(run)


def test_a_narrow_terminal_still_tells_gaps_from_passes():
    assert "rejected 1 1\naccepted 2 3 gaps\n" in summary(day_one_run(), 80)


def test_a_project_with_no_families_is_not_told_of_one():
    assert "config: 1 case\ne.g. embed.weight has 38" in summary(run_of(both("accepted", family="default")))


def test_known_gaps_are_counted_and_not_listed():
    text = summary(day_one_run(known=True))
    assert "No new gap; 3 gaps known" in text
    assert "1 assert in 1 file; all known" in text
    assert "zoo/llama.py" not in text
    assert next_command(day_one_run(known=True)) is None


def test_a_new_gap_stands_out_from_known_ones():
    known = day_one_run(known=True)
    run = run_of(
        [*known.cases, *both("accepted", target="fresh")], guard=[*known.guard, Finding("b.py", 3, "assert", "f")]
    )
    text = summary(run)
    assert "1 new gap, from 1 cause; 3 known to the baseline." in text
    assert "e.g. llama: fresh has" in text
    assert "1 new, 1 known:\nb.py:3" in text
    assert "norm.weight" not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"complete": False}, "the run stopped early"),
        ({"verdicts_off": ["accepted", "hung"]}, "`fail-on` turns off accepted, hung; `extend-fail-on`"),
        ({"unchecked": ["the control exercises little"]}, "Not checked:\nthe control exercises little"),
        (
            {"parts": [PartResult("t", "t5", "a.bin", 0, "never read"), PartResult("t", "t5", "b.bin", 9)]},
            "t5: no case for a.bin: never read",
        ),
        ({"guard_ran": False}, "Source guard: not part of this run"),
        ({"problems": ["boundary entry 'x' matches nothing"]}, "boundary entry 'x' matches nothing"),
        (
            {"items": [item("t5", outcome="skipped", reason="needs a GPU")]},
            "t5: tensor-shape skipped under python: needs a GPU",
        ),
        (
            {"items": [item("t5", outcome="failed", reason="the control\nfailed", checked=False)]},
            "not judged under python: the control failed",
        ),
        (
            {"items": [item("t5", outcome="failed", reason="a known gap is fixed")]},
            "failed under python: a known gap is fixed",
        ),
    ],
)
def test_what_went_unchecked_shows_beside_passing_cases(change, expected):
    assert expected in summary(run_of(green_run().cases, **change))


def test_a_first_run_with_no_checkpoint_gives_the_whole_remedy_and_offers_no_baseline():
    reason = "the control does not load, " * 8 + "so fill in load()"
    run = run_of([], [item(outcome="failed", reason=reason, checked=False)], guard=day_one_run().guard)
    assert reason in summary(run, 80).replace("\n", " ")
    assert next_command(run) == ["ckptguard", "fix"]
    assert "baseline" not in summary(run)


def test_a_control_that_fails_shows_the_end_of_a_programs_output():
    reason = "loading a tensor\n" * 50 + "error: no such architecture"
    assert "architecture" in summary(run_of([], [item(outcome="failed", reason=reason, checked=False)]), 80)


def test_unchecked_cases_are_named():
    text = summary(
        run_of([*both("loaded-unchecked", group="valid", detail="no result"), *both("skipped", detail="no links here")])
    )
    assert "llama: 1 case loaded, and not compared: no result" in text
    assert "llama: 1 case skipped: no links here" in text


def test_a_mode_that_did_not_run_has_no_zeros():
    text = summary(run_of([case("rejected")]))
    assert "rejected 1 -" in text
    assert "python -O: no checkpoint test ran in this mode" in text


def test_a_program_is_not_missing_a_twin():
    assert "Not checked" not in summary(run_of([case("rejected", error="ProgramRefused")]))


def test_an_empty_run_claims_nothing():
    assert summary(Run()) == "No checkpoint test ran\n\nSource guard: not part of this run"


def test_coverage_lists_idle_checks_and_outside_asserts():
    checks = [Check("a.py", 1, fired=True), Check("a.py", 2, fired=False), Check("A.py", 3, fired=False)]
    text = summary(green_run()._replace(coverage_ran=True, checks=checks, undeclared=[Location("util.py", 9)]))
    assert "1 of the 2 checks in the files that ran:\na.py:2\n\nThe boundary has 1 check in files that no load" in text
    assert text.endswith("1 assert ran during a load outside the boundary:\nutil.py:9")


def test_coverage_begins_with_the_family_that_ran_though_others_were_imported():
    files = ["zoo/bert/io.py", "zoo/common.py", "zoo/llama/io.py"]
    run = run_of(both("rejected", site="zoo/common.py:9"), coverage_ran=True, traced_files=files)
    text = summary(run._replace(checks=[Check(path, 1, fired=False) for path in files]))
    assert "that ran:\nzoo/common.py:1\nzoo/llama/io.py:1\nzoo/bert/io.py:1\n" in text


def test_the_next_commands_work_from_where_pytest_started():
    run = day_one_run()._replace(command="pytest -q", test_prefix="my zoo/", settings_folder="my zoo")
    assert next_command(run) == ["ckptguard", "fix", "my zoo"]
    assert commands(run)[1] == [
        "pytest",
        "-q",
        "my zoo/tests/test_zoo.py::test_loader[bert-tensor-missing]",
        "--ckptguard-case=tensor-missing/grow-first:norm.weight",
    ]


def test_the_summary_ends_with_what_was_not_checked_and_one_command():
    *_, unchecked, last = summary(run_of(both("accepted"), unchecked=["something"])).split("\n\n")
    assert unchecked.startswith("Not checked:")
    assert last == "Next, write the contracts that the validator needs:\nckptguard learn"


def test_ckptguard_run_gets_its_own_commands():
    run = run_of(both("crashed"), run_command="ckptguard run m {options} -- prog {checkpoint}", guard_ran=False)
    command = ["ckptguard", "run", "m", "--case=tensor-shape/grow-first:embed.weight", "--", "prog", "{checkpoint}"]
    assert commands(run) == [command] == [next_command(run)]
    assert "--ckptguard" not in summary(run)
    assert "Source guard" not in summary(run)


def test_a_result_that_differs_between_the_modes_reruns_the_whole_test():
    run = run_of([case("changed", OPTIMIZED, group="both-modes")])
    assert commands(run)[0][3:] == ["tests/test_zoo.py::test_loader", "-k", "llama"]


def test_an_assert_that_the_guard_missed_suggests_coverage():
    assert next_command(day_one_run()._replace(guard=[]))[-1] == "--ckptguard-coverage"
    assert "--ckptguard-coverage" not in summary(day_one_run()._replace(guard=[], guard_ran=False))


def test_a_case_with_an_unprintable_name_is_rerun_by_wildcard():
    assert commands(run_of([case("accepted", target="a\nb\ud800")]))[0][-1].endswith(":a?b?")


def test_a_cut_list_says_so_and_offers_the_page():
    assert " of 60 shown)" in summary(crowded_run())
    assert "--ckptguard-report=ckptguard.html" in summary(crowded_run())


def test_a_narrow_terminal_keeps_the_file_and_line():
    run = Run(guard=[Finding("deep/" * 30 + "loader.py", 114, "assert", None)], guard_ran=True)
    assert "deep/loader.py:114:" in summary(run, 60)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(
    name=st.just(AWKWARD) | st.just("::error::x ##[error] " * 9) | st.just("模" * 300) | st.text(st.characters()),
    width=st.integers(40, 200),
)
def test_any_run_has_a_short_printable_summary(name, width):
    lines = summary_lines(crowded_run(families=2, name=name), width)
    assert len(lines) <= 400
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if line.lstrip().startswith("::") or "##[" in line] == []
    for title in ("Problems", "Not checked", "Source guard"):
        assert any(line.startswith(title) for line in lines)
