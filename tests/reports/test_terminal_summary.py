import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_runs import AWKWARD, both, case, crowded_run, day_one_run, green_run, item, run_of

from pytest_ckptguard.reports.causes import MEANINGS
from pytest_ckptguard.reports.terminal import summary_lines
from pytest_ckptguard.results import OPTIMIZED, Check, Finding, Location, Run


def summary(run, width=200):
    return "\n".join(" ".join(line.split()) for line in summary_lines(run, width))


def commands(run):
    return [shlex.split(line) for line in summary_lines(run, 80) if line.startswith(("  pytest", "  ckptguard"))]


def test_a_green_run_takes_a_few_lines():
    assert summary_lines(green_run(), 80) == [
        "2 cases in 1 family  python  python -O",
        "  rejected                1          1",
        "  loaded                  1          1",
        "",
        "Source guard: no findings",
    ]


def test_a_wide_terminal_explains_the_verdicts():
    assert f"assert 1 0 {MEANINGS['assert']}" in summary(day_one_run())


def test_a_difference_is_told_by_source_line():
    assert "1 case differs under python -O" in summary(day_one_run())
    assert "1 zoo/llama.py:41: an assert stops these; python -O accepts them" in summary(day_one_run())


def test_a_line_with_mixed_differences_does_not_overstate():
    stopped = [case("assert", target=name, site="a.py:1") for name in "xyz"]
    twins = [
        case(verdict, OPTIMIZED, target=name)
        for name, verdict in zip("xyz", ["accepted", "accepted", "hung"], strict=True)
    ]
    assert "2 a.py:1: an assert stops these; python -O accepts them" in summary(run_of(stopped + twins))
    assert "1 a.py:1: assert under python, hung under python -O" in summary(run_of(stopped + twins))


def test_causes_span_families_and_count_a_case_once():
    text = summary(day_one_run())
    assert "3 cases with a new gap, from 2 causes:\n2 norm.weight: accepted in bert, llama" in text
    assert "1 zoo/llama.py:41: assert in llama" in text
    assert "embed.weight: accepted" not in text


def copied_mistake(families):
    return [
        result
        for family in families
        for result in both("wrong-error", family=family, error="KeyError", site=f"{family}.py:7")
    ]


def test_one_mistake_in_many_families_is_one_cause():
    assert "from 1 cause:\n4 KeyError: wrong-error at 4 lines in 4 families" in summary(run_of(copied_mistake("abcd")))
    assert "from 3 causes:\n1 a.py:7: wrong-error (KeyError) in a" in summary(run_of(copied_mistake("abc")))


def test_a_check_that_every_family_lacks_is_one_cause():
    cases = [
        result
        for name in "abcd"
        for target in (name, "head")
        for result in both("accepted", family=name, target=target)
    ]
    assert "from 1 cause:\n8 tensor-shape: accepted in 4 families, most often head\ne.g. a: head" in summary(
        run_of(cases)
    )


def test_families_skipped_for_one_reason_share_a_row():
    skipped = [item(name, outcome="skipped", reason=f"{name}: too large") for name in "abcd"]
    assert "4 families: tensor-shape skipped under python: too large\na, b, c, d" in summary(run_of([], skipped))


def test_the_case_to_rerun_is_of_the_cause_listed_first():
    run = run_of([*copied_mistake("dcba"), *both("accepted", family="x"), *both("accepted", family="y")])
    assert commands(run)[0][-2].endswith("[a-tensor-shape]")


def test_the_order_of_the_items_does_not_matter():
    run = crowded_run(families=5)
    backwards = sorted(run.cases, key=lambda result: result.test, reverse=True)
    assert summary(run._replace(cases=backwards, items=run.items[::-1])) == summary(run)


def test_a_narrow_terminal_still_tells_gaps_from_passes():
    assert "rejected 1 1\naccepted 2 3 gaps\n" in summary(day_one_run(), 80)


def test_a_project_with_no_families_is_not_told_of_one():
    assert "1 embed.weight: accepted\ne.g. embed.weight has 38" in summary(run_of(both("accepted", family="default")))


def test_known_gaps_are_counted_and_not_listed():
    text = summary(day_one_run(known=True))
    assert "none new, 3 cases known" in text
    assert "1 assert in 1 file; all known" in text
    assert "zoo/llama.py" not in text
    assert commands(day_one_run(known=True)) == []


def test_a_new_gap_stands_out_from_known_ones():
    known = day_one_run(known=True)
    run = run_of(
        [*known.cases, *both("accepted", target="fresh")], guard=[*known.guard, Finding("b.py", 3, "assert", "f")]
    )
    text = summary(run)
    assert "1 case with a new gap, from 1 cause; 3 known:\n1 fresh: accepted in llama" in text
    assert "1 new, 1 known:\nb.py:3" in text
    assert "norm.weight" not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"complete": False}, "the run stopped early"),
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
    assert commands(run) == [["ckptguard", "fix"]]


def test_unchecked_cases_are_named():
    text = summary(run_of([*both("loaded-unchecked", group="valid"), *both("skipped", detail="no links here")]))
    assert "1 llama: valid variants loaded with no result to compare" in text
    assert "1 llama: cases skipped: no links here" in text


def test_a_mode_that_did_not_run_has_no_zeros():
    text = summary(run_of([case("rejected")]))
    assert "rejected 1 -" in text
    assert "python -O: no checkpoint test ran in this mode" in text


def test_an_empty_run_claims_nothing():
    assert summary(Run()) == "No checkpoint test ran\n\nSource guard: not part of this run"


def test_coverage_lists_idle_checks_and_outside_asserts():
    checks = [Check("a.py", 1, fired=True), Check("a.py", 2, fired=False)]
    text = summary(green_run()._replace(coverage_ran=True, checks=checks, undeclared=[Location("util.py", 9)]))
    assert "No case set off 1 of the boundary's 2 checks:\na.py:2\n" in text
    assert text.endswith("1 assert ran during a load outside the boundary:\nutil.py:9")


def test_the_next_commands_work_from_where_pytest_started():
    run = day_one_run()._replace(command="pytest -q", test_prefix="my zoo/", settings_folder="my zoo")
    assert commands(run) == [
        ["ckptguard", "fix", "my zoo"],
        [
            "pytest",
            "-q",
            "my zoo/tests/test_zoo.py::test_loader[bert-tensor-missing]",
            "--ckptguard-case=tensor-missing/grow-first:norm.weight",
        ],
        ["pytest", "-q", "my zoo/tests", "--ckptguard-update-baseline"],
    ]


def test_an_assert_that_the_guard_missed_suggests_coverage():
    assert commands(day_one_run()._replace(guard=[]))[0][-1] == "--ckptguard-coverage"
    assert "--ckptguard-coverage" not in summary(day_one_run()._replace(guard=[], guard_ran=False))


def test_a_case_with_an_unprintable_name_is_rerun_by_wildcard():
    assert commands(run_of([case("accepted", target="a\nb\ud800")]))[0][-1].endswith(":a?b?")


def test_a_cut_list_says_so_and_offers_the_page():
    assert "of 60 shown" in summary(crowded_run())
    assert commands(crowded_run())[-1][-1] == "--ckptguard-report=ckptguard.html"


def test_a_narrow_terminal_keeps_the_file_and_line():
    run = Run(guard=[Finding("deep/" * 30 + "loader.py", 114, "assert", None)], guard_ran=True)
    assert "deep/loader.py:114:" in summary(run, 60)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(name=st.just(AWKWARD) | st.just("模" * 300) | st.text(st.characters()), width=st.integers(40, 200))
def test_any_run_has_a_short_printable_summary(name, width):
    lines = summary_lines(crowded_run(families=2, name=name), width)
    assert len(lines) <= 200
    assert all(line.isprintable() for line in lines)
    for title in ("Problems", "Not checked", "Source guard"):
        assert any(line.startswith(title) for line in lines)
