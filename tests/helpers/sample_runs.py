"""Runs to make reports from."""

from pytest_ckptguard.support.results import (
    MODES,
    OPTIMIZED,
    TWIN_SUFFIX,
    CaseResult,
    Check,
    Finding,
    ItemResult,
    Location,
    PartResult,
    Run,
)
from pytest_ckptguard.support.verdicts import BAD_VERDICTS, Verdict

AWKWARD = "a\x1b[31m\n\r\0\ud800\u202e<b>|`*_[x](y)</script><!--&amp;模型"
GROUPS = ("tensor-shape", "tensor-missing", "config", "file", "header", "valid")


def node_id(family, group, mode):
    return f"tests/test_zoo.py::test_loader[{family}-{group}]" + (TWIN_SUFFIX if mode == OPTIMIZED else "")


def item(family="llama", group="tensor-shape", mode="normal", outcome="passed", **fields):
    return ItemResult(node_id(family, group, mode), family, group, mode, outcome, **fields)


def case(
    verdict, mode="normal", family="llama", group="tensor-shape", target="embed.weight", fault="grow-first", **fields
):
    fields = {
        "description": f"{target} has 38 rows, not 37",
        "subject": target,
        "gap": verdict in BAD_VERDICTS,
        **fields,
    }
    return CaseResult(
        node_id(family, group, mode), family, group, f"{group}/{fault}:{target}", mode, Verdict(verdict), **fields
    )


def both(verdict, **fields):
    return [case(verdict, mode, **fields) for mode in MODES]


def option(verdict, name, family="llama", **fields):
    """A case of the group `options`, such as hidden_act:gelu."""
    field, _, value = name.partition(":")
    fields = {"description": f"`{field}` is {value}", "subject": field, **fields}
    return case(verdict, family=family, group="options", **fields)._replace(case=f"options/{name}")


def declined(form, family="llama"):
    said = {"error": "KeyError", "message": f"{family} has no {form}"}
    description = f"the weights are `{form}`"
    return case(
        "declined", family=family, group="forms", fault=form, description=description, published_by="Acme", **said
    )


def run_of(cases, items=(), **fields):
    """A run with the items that these cases imply, and then ``items``."""
    failed = {result.test for result in cases if result.gap and not result.known}
    implied = {
        result.test: item(result.family, result.group, result.mode, "failed" if result.test in failed else "passed")
        for result in cases
    }
    return Run(items=[*implied.values(), *items], cases=cases, **{"guard_ran": True, **fields})


def green_run():
    return run_of([*both("rejected", error="ValueError"), *both("loaded", group="valid")])


def day_one_run(known=False):
    """An assert that -O removes, and a check that is missing."""
    stopped = {"error": "AssertionError", "message": "bad embedding", "site": "zoo/llama.py:41"}
    cases = [
        case("assert", known=known, **stopped),
        case("accepted", OPTIMIZED, known=known),
        *both("accepted", group="tensor-missing", target="norm.weight", known=known, where="zoo/io.py:7"),
        *both(
            "accepted", family="bert", group="tensor-missing", target="norm.weight", known=known, where="zoo/io.py:7"
        ),
        *both("rejected", family="bert", error="ValueError", message="embed.weight is too long", site="zoo/bert.py:9"),
    ]
    return run_of(cases, guard=[Finding("zoo/llama.py", 41, "assert", "load", known=known)])


def harmful_run():
    """Every harm. The graver a cause is, the fewer cases it has."""

    def many(count, verdict, **fields):
        return [case(verdict, target=f"{verdict}{number}", gap=True, **fields) for number in range(count)]

    return run_of(
        [
            *many(10, "skipped", group="valid"),
            *many(9, "wrong-error", group="file", error="SafetensorError", refusal_class="safetensors.SafetensorError"),
            *many(8, "refused", group="valid", error="KeyError", message="no such key"),
            *many(7, "hung", group="header"),
            *many(6, "crashed", group="header"),
            *many(5, "accepted"),
            *many(4, "accepted", group="tensor-missing"),
            *many(3, "assert", error="AssertionError"),
            *many(2, "unused"),
            *many(1, "changed", group="forms", difference="result['eps'] is 1e-05, not 1e-06"),
        ]
    )


def crowded_run(families=12, targets=14, name="model"):
    """Every verdict and every section, with more rows than a screen has."""
    verdicts = list(Verdict)
    cases = []
    for number in range(families):
        for group in GROUPS:
            for index in range(targets):
                for shift, mode in enumerate(MODES):
                    verdict = verdicts[(index + shift * (index % 3 == 0)) % len(verdicts)]
                    site = f"src/{name}/families/family{number}/checkpoint_mapper.py:{index}" if index % 2 else None
                    text = {"error": name, "message": f"{name} {index}", "detail": name, "site": site}
                    cases.append(case(verdict, mode, f"family{number}", group, f"{name}.{index}.weight", **text))
    many = range(60)
    return run_of(
        cases,
        [item(f"{name}{n}", outcome="failed", reason=f"{name} {n}", checked=False) for n in many],
        complete=False,
        guard=[Finding(f"src/{name}.py", n, "assert", name) for n in many],
        checks=[Check(f"src/{name}.py", n, fired=False) for n in many],
        undeclared=[Location(f"src/{name}.py", n) for n in many],
        problems=[f"{name} {n}" for n in many],
        coverage_ran=True,
        traced_files=[f"src/{name}.py"],
        parts=[PartResult("test", "family0", f"{name}{n}", 0, f"{name} {n}") for n in many],
        unchecked=[name],
    )
