"""Fixed code raises, in both modes, exactly when the original did in normal mode, and after the same effects."""

import itertools
import random

import pytest
from guard_projects import rewritten

VALUES = [0, 1, float("nan"), None, "", [1], {1}, {2}]
ATOMS = [
    "a",
    "b",
    "1",
    "None",
    "'s'",
    '"{é}"',
    "(a, 1)",
    "[b]",
    "len(a)",
    "a.real",
    "b[0]",
    "see(a)",
    "see(b)",
    "see(a).real",
    "see(b)[0]",
    "-see(a) + len(see(b))",
    "unset",
]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">=", "is", "is not", "in", "not in"]
MESSAGES = ["", "", "", ', "m"', ", (a, b)", ", see(b)", ', \\\n f"{a}"', ', ("x"  # kept\n "y")', ', """x\n y"""']
PLACES = [
    "{s}",
    "{s}  # kept",
    "{s}  # kept  # noqa: E711",
    "see(0); {s}; see(1)",
    "if b: {s}",
    "if a: see(0)\n\0else: see(1); {s};",
    "for _ in 'ab': \\\n   {s} ; \\\n see(2)",
    "try: {s}\n\0finally: see(3)",
    "{s}; {s}",
]
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")


def condition(rng, depth):
    def operand():
        return rng.choice(ATOMS) if rng.random() < 0.8 else f"({condition(rng, depth - 1)})"

    def inner():
        return rng.choice(["{}", "({})", "(\n{}\n)", "({}  # kept\n)"]).format(condition(rng, depth - 1))

    forms = [
        lambda: rng.choice(["a", "see(b)", "False", "isinstance(a, int)", "len(a) > 0", "all(see(k) for k in a)"]),
        lambda: f"{operand()} {rng.choice(COMPARISONS)} {operand()}",
        lambda: f"{operand()} {rng.choice(COMPARISONS)} \\\n {operand()}",
        lambda: f"{operand()} {rng.choice(COMPARISONS)} {operand()} {rng.choice(COMPARISONS)} {operand()}",
        lambda: f"not {inner()}",
        lambda: f"{inner()} and {inner()}",
        lambda: f"{inner()} or {inner()}",
        lambda: f"({inner()}) if ({inner()}) else ({inner()})",
        lambda: f"(w := {inner()})",
    ]
    return rng.choice(forms if depth > 0 else forms[:2])()


def program(rng):
    statement = f"assert {condition(rng, 2)}{rng.choice(MESSAGES)}"
    body = ("\0" + rng.choice(PLACES).format(s=statement) + "\n\0see(9)\n").replace("\0", rng.choice(["    ", "\t"]))
    return f"def load(a, b, see):\n{body}".replace("\n", rng.choice(["\n", "\r\n"]))


def outcomes(text, optimize, refusal):
    namespace = {}
    exec(compile(text, "loader.py", "exec", optimize=optimize), namespace)
    results = []
    for a, b in itertools.product(VALUES, repeat=2):
        seen = []
        try:
            namespace["load"](a, b, lambda value, seen=seen: seen.append(value) or value)
            results.append((seen, "returned", None))
        except refusal as error:
            results.append((seen, "refused", error.args))
        except Exception as error:
            results.append((seen, type(error), None))
    return results


@pytest.mark.parametrize("seed", range(8))
def test_fixed_code_behaves_as_the_original_did(seed):
    rng = random.Random(seed)
    endings = set()
    for _ in range(40):
        before = program(rng)
        result = rewritten(before)
        assert not result.left, before
        assert "assert" not in result.text
        assert result.text.count("# kept") == before.count("# kept"), before
        assert rewritten(result.text).text == result.text
        expected = outcomes(before, 0, AssertionError)
        endings.update(ending for _, ending, _ in expected)
        for optimize in (0, 1):
            for old, new in zip(expected, outcomes(result.text, optimize, ValueError), strict=True):
                assert new[:2] == old[:2], (before, result.text)
                if old[2] and not isinstance(old[2][0], tuple):  # a tuple of values becomes a sentence
                    assert new[2] == old[2], (before, result.text)
    assert {"returned", "refused"} <= endings
