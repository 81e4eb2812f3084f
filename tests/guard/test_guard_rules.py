import pytest
from guard_projects import findings_in

from pytest_ckptguard.guard.messages import describe_findings


def rules(root, source):
    return [(finding.line, finding.rule) for finding in findings_in(root, source)]


def test_an_assert_is_found_in_every_kind_of_block(tmp_path):
    source = """
        assert a
        class Model:
            assert b
            @classmethod
            async def load(cls):
                def inner():
                    if a: assert c
                    else: x = 1; assert d
                async with a:
                    try: pass
                    except E: assert e
                    finally: assert f
        match a:
            case 1: assert g
    """
    assert [(finding.line, finding.function) for finding in findings_in(tmp_path, source)] == [
        (1, None),
        (3, "Model"),
        (7, "Model.load.inner"),
        (8, "Model.load.inner"),
        (11, "Model.load"),
        (12, "Model.load"),
        (14, None),
    ]


def test_the_word_elsewhere_is_no_finding(tmp_path):
    source = (
        '"""\nassert x\nif __debug__: pass\n# ckptguard: allow this\n"""\n# so: assert y\nassert_ok = 1\nasserté = 2\n'
    )
    assert rules(tmp_path, source) == []


@pytest.mark.parametrize(
    "source",
    [
        "if __debug__: check()",
        "if not __debug__ and x: pass",
        "y = check(x) if __debug__ else x",
        "__debug__ and check()",
        "STRICT = __debug__",
        "import sys; y = sys.flags.optimize == 0",
        "import sys as system; y = not system.flags.optimize",
        "from sys import flags as f; y = f.optimize",
        "y = getattr(sys.flags, 'optimize', 0)",
    ],
)
def test_code_that_depends_on_the_mode(tmp_path, source):
    assert rules(tmp_path, source) == [(1, "debug-only")]


@pytest.mark.parametrize("source", ["print(__debug__)", "x = f'{sys.flags.optimize}'", "if model.flags.optimize: pass"])
def test_code_that_does_not_depend_on_the_mode(tmp_path, source):
    assert rules(tmp_path, source) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("assert a  # ckptguard: allow narrows a type", []),
        ("# ckptguard: allow narrows a type\nassert a\nassert b", [(3, "assert")]),
        ("assert (\n    a  # ckptguard: allow narrows a type\n)", []),
        ("assert a  # noqa: S101  # ckptguard: allow narrows a type", []),
        ("assert a  # ckptguard: allow", [(1, "assert"), (1, "stale-waiver")]),
        ("assert a  # ckptguard: allow <reason>", [(1, "assert"), (1, "stale-waiver")]),
        ("x = 1  # ckptguard: allow why\nassert a", [(1, "stale-waiver"), (2, "assert")]),
        ("# ckptguard: allow why\n\nassert a", [(1, "stale-waiver"), (3, "assert")]),
        ("if __debug__:  # ckptguard: allow logging\n    assert a", [(2, "assert")]),
        ("if __debug__:\n    assert a  # ckptguard: allow why", [(1, "debug-only")]),
    ],
)
def test_waivers(tmp_path, source, expected):
    assert rules(tmp_path, source) == expected


def test_the_key_survives_a_reformat_but_not_another_condition(tmp_path):
    sources = ['assert a["k"]==(1,2)', "\n\nassert (\n    a['k'] == (1, 2)\n), 'why'", "assert a['k'] == (1, 3)"]
    first, moved, other = (findings_in(tmp_path, source)[0].key for source in sources)
    assert first == moved != other


def test_a_finding_gives_the_place_the_problem_and_the_next_step(tmp_path):
    assert describe_findings(findings_in(tmp_path, "é = 1; assert é")).splitlines() == [
        "loader.py:1:8: python -O removes this assert, so its check does not run there [assert]",
        "    é = 1; assert é",
        "Run `ckptguard fix`, or waive an assert with: # ckptguard: allow <reason>",
    ]
