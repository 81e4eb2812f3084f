import json

import pytest
from sample_runs import both, case, crowded_run, day_one_run, harmful_run, item, option, run_of

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.reports.advice import Adviser
from pytest_ckptguard.reports.causes import group_by_cause
from pytest_ckptguard.reports.failures import describe_cause
from pytest_ckptguard.reports.json_report import render_json
from pytest_ckptguard.support.results import OPTIMIZED, PartResult
from pytest_ckptguard.support.verdicts import Harm, Verdict


def listed(cases):
    return [(cause.title, cause.size, cause.error) for cause in group_by_cause(cases)]


def ids(cases):
    return [cause.id for cause in group_by_cause(cases)]


def missing(error, target, **fields):
    return both("wrong-error" if error else "accepted", group="tensor-missing", target=target, error=error, **fields)


@pytest.mark.parametrize("tensors", [3, 300])
def test_a_loader_with_no_checks_has_two_causes_however_many_tensors_it_has(tensors):
    cases = [*both("incidental", target="a", error="ValueError"), *both("wrong-error", target="b", error="IndexError")]
    for number in range(tensors):
        cases += both("accepted", target=f"w{number}", where=f"a.py:{number}")
        cases += missing("KeyError", f"w{number}", site=f"a.py:{number}")
    assert listed(cases) == [
        ("tensor shapes are not compared with the config", tensors + 2, None),
        ("a missing tensor surfaces as KeyError", tensors, "KeyError"),
    ]


def test_a_cause_that_names_an_error_holds_no_other():
    errors = ["KeyError"] * 4 + ["TypeError"] * 3 + ["OSError", "EOFError", None]
    assert listed([result for n, error in enumerate(errors) for result in missing(error, str(n))]) == [
        ("a missing tensor goes unnoticed", 1, None),
        ("a missing tensor surfaces as KeyError", 4, "KeyError"),
        ("a missing tensor surfaces as TypeError", 3, "TypeError"),
        ("a missing tensor surfaces as various errors", 2, None),
    ]


def test_what_a_library_refuses_on_purpose_is_not_called_chance():
    [(by_chance, _, _)] = listed([case("incidental", error="ValueError")])
    [(on_purpose, _, _)] = listed([case("incidental", error="ValueError", refusal_class="ValueError")])
    assert by_chance.endswith("is caught only by chance, in a library")
    assert on_purpose.endswith("is refused by a library, whose message does not name it")


def test_one_cause_spans_groups_and_families():
    places = [("a", "file", "empty"), ("b", "header", "bom"), ("c", "index", "shard-short")]
    cases = [case("wrong-error", family=f, group=g, fault=fault, error="SafetensorError") for f, g, fault in places]
    [cause] = group_by_cause(cases)
    assert (cause.title, cause.families) == ("a damaged weights file surfaces as SafetensorError", ["a", "b", "c"])


def test_causes_go_by_harm_and_then_by_size():
    report = json.loads(render_json(harmful_run()))
    assert [(cause["harm"], cause["id"]) for cause in report["causes"]] == [
        ("wrong-model", "changed-form"),
        ("wrong-model", "unused"),
        ("accepted", "assert"),
        ("accepted", "tensor-missing"),
        ("accepted", "tensor-shape"),
        ("crash", "hung"),
        ("crash", "crashed"),
        ("refused", "refused"),
        ("wrong-error", "weights-file/SafetensorError"),
        ("unchecked", "skipped"),
    ]
    differences = {entry["verdict"]: entry["difference"] for entry in report["cases"] if entry["difference"]}
    assert differences == {"changed": "result['eps'] is 1e-05, not 1e-06"}


def test_options_that_fail_for_one_reason_are_one_cause():
    ropes = [option("changed", f"rope_type:{name}", subject="rope_parameters") for name in ("yarn", "linear")]
    cases = [*ropes, option("changed", "hidden_act:gelu"), option("unused", "mlp_bias:true")]
    assert [(cause.title, cause.size) for cause in group_by_cause(cases)] == [
        ("`rope_parameters` is ignored or computed wrongly", 2),
        ("`hidden_act` is ignored or computed wrongly", 1),
        ("the tensors that `mlp_bias` adds are not used", 1),
    ]
    assert all("Support the option, or refuse it" in cause.defect.remedy for cause in group_by_cause(cases))
    assert ids([option("changed", "control")]) == ["changed-control"]


def test_the_errors_line_keeps_the_classes_that_the_test_declares():
    cases = [case("wrong-error", error="BadFile", refusal_class="lib.BadFile")]
    run = run_of(cases)._replace(items=[item(errors=("zoo.Refused",))])
    advice = Adviser(run).on_errors(group_by_cause(cases))
    assert advice.lines == ['errors = ["zoo.Refused", "lib.BadFile"]']
    assert "replace your `errors`" in advice.text
    assert advice.lines[0] in Adviser(run).remedy(group_by_cause(cases)[0])


@pytest.mark.parametrize(("on_purpose", "is_offered"), [(0, False), (1, False), (2, True)])
def test_a_class_that_mostly_comes_by_chance_is_not_offered_as_a_refusal(on_purpose, is_offered):
    names = ["RuntimeError"] * on_purpose + [None] * (3 - on_purpose)
    cases = [
        case("wrong-error", target=str(n), error="RuntimeError", refusal_class=name) for n, name in enumerate(names)
    ]
    assert (Adviser(run_of(cases)).on_errors(group_by_cause(cases)) is not None) == is_offered


@pytest.mark.parametrize(
    ("group", "fault", "subject", "expected"),
    [
        ("config", "plus-one", "vocab_size", "config-size"),
        ("config", "string", "vocab_size", "config-type"),
        ("config", "fraction", "vocab_size", "config-type"),
        ("config", "unknown-model-type", "model_type", "config-value"),
        ("config", "absent", "config/absent", "config-file"),
        ("header", "duplicate-key", "header/duplicate-key", "repeated-key"),
        ("file", "absent", "file/absent", "no-file"),
        ("index", "shard-absent", "index/shard-absent", "no-file"),
        ("index", "ghost-entry", "index/ghost-entry", "index"),
        ("merges", "reversed", "merges/reversed", "own-merges"),
    ],
)
def test_a_fault_belongs_to_the_check_that_would_catch_it(group, fault, subject, expected):
    assert ids([case("accepted", group=group, fault=fault, subject=subject)]) == [expected]


def test_every_malformed_group_of_the_catalogue_has_a_remedy_of_its_own():
    cases = [case("accepted", group=name) for name, group in GROUPS.items() if not group.is_valid]
    assert [found for found in ids(cases) if found.startswith("own-")] == []


def test_only_a_new_check_on_what_loads_today_needs_a_reference():
    causes = json.loads(render_json(harmful_run()))["causes"]
    assert [cause["id"] for cause in causes if "reference" in cause["remedy"]] == ["tensor-missing", "tensor-shape"]


def test_valid_checkpoints_that_fail_are_told_apart():
    cases = [case(verdict, group=group) for verdict in ("refused", "changed") for group in ("valid", "references")]
    cases += [case("changed", group="forms"), case("changed", OPTIMIZED, group="both-modes")]
    assert set(ids(cases)) == {"refused", "refused-reference", "changed", "changed-form", "changed-by-mode"}


def test_what_python_o_does_after_an_assert_is_no_second_cause():
    [cause] = group_by_cause([case("assert", error="AssertionError", site="a.py:1"), case("accepted", OPTIMIZED)])
    assert (cause.id, cause.size, cause.error) == ("assert", 1, None)
    assert [place.where for place in cause.places()] == ["a.py:1"]


def test_an_assertion_error_that_survives_python_o_is_not_blamed_on_an_assert():
    assert ids(both("assert", error="AssertionError")) == ["assertion-error"]


@pytest.mark.parametrize(("file", "is_offered"), [("a.safetensors", True), ("a.gguf", True), ("a.onnx", False)])
def test_the_validator_is_offered_for_the_formats_that_it_reads(file, is_offered):
    run = run_of(both("accepted"), parts=[PartResult("t", "llama", name, 9) for name in ("config.json", file)])
    assert ("validate(" in Adviser(run).remedy(group_by_cause(run.cases)[0])) == is_offered


def test_crashes_are_grouped_by_signal():
    details = {"header": "killed by SIGSEGV", "config": "killed by SIGSEGV", "file": "SIGFPE", "index": "out of memory"}
    assert [title for title, _, _ in listed(case("crashed", group=g, detail=text) for g, text in details.items())] == [
        "the loader dies of SIGSEGV",
        "the loader kills its process or runs out of memory",
        "the loader dies of SIGFPE",
    ]


def test_the_example_is_a_case_that_loaded_if_there_is_one():
    raised = [case("wrong-error", target=name, error="IndexError") for name in "ab"]
    assert group_by_cause([*raised, case("accepted", target="z")])[0].example().subject == "z"


def test_the_detail_lists_every_tensor_with_its_line():
    cases = [case("accepted", target="a", where="x.py:1"), case("incidental", target="b", error="E", site="x.py:2")]
    text = describe_cause(group_by_cause(cases)[0], run_of(cases))
    assert text.startswith("a has 38 rows, not 37. Under python, the loader took it without an error.")
    assert text.endswith("  all cases:\n    a: 1 accepted at x.py:1\n    b: 1 incidental (E) at x.py:2")


@pytest.mark.parametrize("run", [day_one_run(), day_one_run(known=True), crowded_run(3)], ids=["new", "known", "all"])
def test_json_gives_each_gap_one_cause(run):
    report = json.loads(render_json(run))
    assert [entry["cause"] is not None for entry in report["cases"]] == [result.gap for result in run.cases]
    harms = [cause["harm"] for cause in report["causes"]]
    assert harms == sorted(harms, key=list(Harm).index)
    assert len({cause["id"] for cause in report["causes"]}) == len(harms) > 1
    for cause in report["causes"]:
        members = [entry for entry in report["cases"] if entry["cause"] == cause["id"]]
        assert cause["cases"] == len({(entry["family"], entry["case"]) for entry in members})
        assert cause["harm"] == min((Verdict(entry["verdict"]).harm for entry in members), key=list(Harm).index)
        assert cause["families"] == sorted({entry["family"] for entry in members})
        assert cause["error"] is None or {entry["error"] for entry in members} == {cause["error"]}


def test_json_has_the_places_and_the_parts():
    cases = [case("accepted", where="a.py:1"), case("assert", target="b", site="a.py:2")]
    report = json.loads(render_json(run_of(cases, parts=[PartResult("t.py::t", "llama", "vae/x.bin", 0, "unused")])))
    assert [entry["where"] for entry in report["cases"]] == ["a.py:1", "a.py:2"]
    assert report["parts"] == [
        {"test": "t.py::t", "family": "llama", "path": "vae/x.bin", "cases": 0, "reason": "unused"}
    ]
