import importlib
import re

import pytest
from guard_projects import rewritten

from pytest_ckptguard.guard.fix.verify import CannotFix, check_rewrite
from pytest_ckptguard.guard.source import Source


@pytest.mark.parametrize(
    ("condition", "opposite"),
    [
        ("a == b", "a != b"),
        ("a is not None", "a is None"),
        ("a in b", "a not in b"),
        ("a not in b", "a in b"),
        ("not a", "a"),
        ("not (a or b)", "a or b"),
        ("(a)", "not a"),
        ("a < b", "not a < b"),
        ("len(a) >= 2", "len(a) < 2"),
        ("a == b == c", "not a == b == c"),
        ("a is None or a.x == 1", "a is not None and a.x != 1"),
        ("a == 1 and (b == 2 or c)", "a != 1 or (b != 2 and not c)"),
        ("a == 1 and b == 2 or c == 3", "(a != 1 or b != 2) and c != 3"),
        ("a and b", "not (a and b)"),
        ("a if b else c", "not (a if b else c)"),
        ("(n := f())", "not (n := f())"),
        ("(n := f()) == 1", "(n := f()) != 1"),
    ],
)
def test_the_condition_reads_as_a_person_would_write_it(condition, opposite):
    assert rewritten(f"assert {condition}, m\n").text == f"if {opposite}:\n    raise ValueError(m)\n"


LAYOUTS = {
    "tuple": (
        "assert n == total, (name, 'cut')",
        'if n != total:\n    raise ValueError(f"expected n == total, got name={name}, cut, n={n}, total={total}")',
    ),
    "shape-as-message": (
        "assert ok, x.shape",
        'if not ok:\n    raise ValueError(f"expected ok, got x.shape={x.shape}")',
    ),
    "pragma": ("assert a.b  # type: ignore", 'if not a.b:  # type: ignore\n    raise ValueError("expected a.b")'),
    "pragma-for-both": (
        "assert a, b.c  # noqa: F821",
        "if not a:  # noqa: F821\n    raise ValueError(b.c)  # noqa: F821",
    ),
    "pragma-on-message": ("assert (\n    a\n), m  # noqa: F821", "if not a:\n    raise ValueError(m)  # noqa: F821"),
    "long-comment": (f"assert a, m  # {'x' * 80}", f"# {'x' * 80}\nif not a:\n    raise ValueError(m)"),
    "long-condition": (
        f"assert {'a' * 40} is None or {'b' * 30} is None, m",
        f"if (\n    {'a' * 40} is not None\n    and {'b' * 30} is not None\n):\n    raise ValueError(m)",
    ),
    "false": ("if a: assert False, m", "if a: raise ValueError(m)"),
    "comment": ("assert a, m  # why\n", "if not a:  # why\n    raise ValueError(m)\n"),
    "one-line": ("if a: assert b, m\nelse: c\n", "if a:\n    if not b:\n        raise ValueError(m)\nelse: c\n"),
    "semicolons": ("a; b; assert c, m; d;\n", "a; b\nif not c:\n    raise ValueError(m)\nd;\n"),
    "backslashes": ("assert a == \\\n  b, \\\n  m\n", "if a != b:\n    raise ValueError(m)\n"),
    "tabs": ("def f():\r\n\tassert a, m\r\n", "def f():\r\n\tif not a:\r\n\t\traise ValueError(m)\r\n"),
    "two-spaces": ("def f():\n  assert a, m\n", "def f():\n  if not a:\n    raise ValueError(m)\n"),
    "case": (
        "match a:\n  case 1: assert b, m\n",
        "match a:\n  case 1:\n      if not b:\n          raise ValueError(m)\n",
    ),
    "inner-comments": (
        "assert (\n    a == b  # one\n), (\n    m  # two\n)\n",
        "if (\n    a != b  # one\n):\n    raise ValueError(\n        m  # two\n    )\n",
    ),
    "adjacent-strings": (
        'assert a, ("x"\n           "y")\n',
        'if not a:\n    raise ValueError(\n        "x"\n        "y"\n    )\n',
    ),
    "long-string": ('assert a, """x\n y"""\n', 'if not a:\n    raise ValueError("""x\n y""")\n'),
    "libcst-would-change": (
        "\ftry: pass\nexcept A : pass\nassert a, m\r",
        "\ftry: pass\nexcept A : pass\nif not a:\r    raise ValueError(m)\r",
    ),
    "waived": ("assert a  # ckptguard: allow why\n", "assert a  # ckptguard: allow why\n"),
    "own-len": ("len = f\nassert len(a) > 0, m", "len = f\nif not len(a) > 0:\n    raise ValueError(m)"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    before, after = LAYOUTS[name]
    assert rewritten(before).text == after


def test_a_file_with_hundreds_of_adjacent_strings():
    table = "TABLE = (\n" + '    "row"\n' * 1000 + ")\n"
    assert rewritten(table + "assert a, m\n").text == table + "if not a:\n    raise ValueError(m)\n"


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("d['w'].real == n", ", got d['w'].real=1, n=3"),
        ("[d][n - 3]['w'] == 2", ", got [d][n - 3]['w']=1, n=3"),
        ("len(d) == n", ", got len(d)=1, n=3"),
        ("next(items) == n", ", got next(items)=7, n=3"),
        ("n == next(items)", ", got n=3"),
        ("d['w'] != d.pop('w')", ""),
        ("(k := next(items)) < n", ", got k=7, n=3"),
        ("n in d", ", got n=3"),
        ("n in {1, 2}", ", got n=3"),
        ("0 > n > missing.x", ", got n=3"),
        ("isinstance(n, str)", ", got type(n)=<class 'int'>"),
        ("all(k == n for k in d)", ""),
        ("d.get(n) is not None", ", got n=3"),
        ("f'layer{n}' in d", ", got n=3"),
        ("n == 1 or d['w'] == 2", ", got n=3, d['w']=1"),
        ("n == 1 and d['absent'] == 2", ", got n=3"),
        ("d is None", ""),
        ("n is None", ", got n=3"),
        ("(k := n) == next(items)", ", got k=3"),
        ("n.real % len(d) == 1", ", got n.real=3, len(d)=1"),
        ("isinstance(d['w'], str)", ", got type(d['w'])=<class 'int'>"),
        ("all(k == n for k in d.keys())", ""),
        (r"""'\n"{' in d""", ""),
    ],
)
def test_a_written_message_names_the_condition_and_the_values(condition, values):
    namespace = {}
    exec(rewritten(f"def load(d, n, items):\n    assert {condition}\n").text, namespace)
    with pytest.raises(ValueError, match="expected") as failure:
        namespace["load"]({"w": 1}, 3, iter([7]))
    assert str(failure.value) == f"expected {condition}{values}"


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("assert fill(model, name)", "got name=w"),
        ("assert not model", "expected not model"),
        ("assert model == other", f"got model={str(list(range(99)))[:80]}, other=[]"),
        ("assert other, (model, name)", f"got model={str(list(range(99)))[:80]}, name=w"),
    ],
)
def test_a_message_shows_only_short_values(statement, ending):
    namespace = {"model": list(range(99)), "other": [], "name": "w", "fill": lambda *_: False}
    with pytest.raises(ValueError, match=re.escape(ending) + "$"):
        exec(rewritten(statement).text, namespace)


SCRIPTED = """
from typing import Optional
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.mode, self.other = 3, "a", "a"
    def forward(self, x, mask: Optional[torch.Tensor] = None):
        assert x.dim() == 2
        assert x.shape[1] == self.width, (x.shape, self.width)
        assert mask is None or mask.size(0) == len(x)
        assert x.sum() > 0
        assert self.mode == self.other
        assert isinstance(mask, torch.Tensor)
        return x + mask
"""


def test_torchscript_compiles_fixed_code(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    (tmp_path / "scripted_model.py").write_text(rewritten(SCRIPTED).text)
    monkeypatch.syspath_prepend(tmp_path)
    model = torch.jit.script(importlib.import_module("scripted_model").Model())
    assert model(torch.ones(2, 3), torch.ones(2, 3)).sum() == 12
    with pytest.raises(torch.jit.Error, match=re.escape("expected x.dim() == 2, got x.dim()=1")):
        model(torch.ones(3))


def test_a_kept_value_hides_no_name():
    text = rewritten("def load(actual):\n    assert f() == 1\n    assert g() == 2\n").text
    assert re.findall(r"(\w+) = ", text) == ["actual_2", "actual_3"]


@pytest.mark.parametrize("source", ["assert f() == 1", "def g():\n    assert f() == 1\n    return locals()"])
def test_no_name_is_added_where_it_would_show(source):
    assert "if f() != 1:" in rewritten(source).text


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("assert (a, 'why')", "always true"),
        ("assert a or not __debug__", "-O"),
        ("assert " + "a + " * 100 + "a", "levels deep"),
    ],
)
def test_an_assert_that_needs_a_person_stays(statement, reason):
    result = rewritten(f"{statement}\nassert b, m\n")
    assert result.text == f"{statement}\nif not b:\n    raise ValueError(m)\n"
    [(line, why)] = result.left
    assert line == 1
    assert reason in why


@pytest.mark.parametrize("decorator", ["triton.jit", "triton.jit(debug=True)", "torch.jit.script"])
def test_an_assert_in_a_compiled_function_stays(decorator):
    source = f"@{decorator}\ndef kernel(x):\n    if x:\n        assert x.ndim == 2\n"
    result = rewritten(source)
    assert result.text == source
    assert "compiles its function" in result.left[0][1]


IMPORT = "from zoo.errors import Bad"


@pytest.mark.parametrize(
    ("head", "new_head", "name"),
    [
        ("#!/bin/python\n", f"#!/bin/python\n{IMPORT}\n\n", "Bad"),
        ('"""Doc."""\n', f'"""Doc."""\n\n{IMPORT}\n', "Bad"),
        ("from __future__ import annotations  # a\n", f"from __future__ import annotations  # a\n{IMPORT}\n", "Bad"),
        ("import os; x = (\n1)\n", f"import os; {IMPORT}; x = (\n1)\n", "Bad"),
        (f"{IMPORT}\n", f"{IMPORT}\n", "Bad"),
        ("from .errors import Bad as B\n", "from .errors import Bad as B\n", "B"),
        ("from other import Bad\n", f"from other import Bad\n{IMPORT} as ZooBad\n", "ZooBad"),
    ],
)
def test_the_import_of_another_class(head, new_head, name):
    assert rewritten(head + "assert 0, m\n", "zoo.errors.Bad").text == f"{new_head}raise {name}(m)\n"


def test_the_module_of_the_class_does_not_import_itself():
    head = "class Bad(ValueError): pass\n"
    assert rewritten(head + "assert 0, m\n", "zoo.loader.Bad").text == head + "raise Bad(m)\n"


@pytest.mark.parametrize(
    "wrong",
    [
        "x = 1\nif a >= b: raise ValueError(m)",
        "x = 1\nif a < b: raise ValueError(m)",
        "x = 1\nif not a < b: raise ValueError(n)",
        "x = 1\nif not a < b: raise KeyError(m)",
        "x = 1\ny = b\nif not y < b: raise ValueError(m)",
        "x = 1\nraise ValueError(m)",
        "x = 1\nif not (x := a) < b: raise ValueError(m)",
        "x = 1.0\nif not a < b: raise ValueError(m)",
        "if not a < b: raise ValueError(m); x = 1",
    ],
)
def test_the_check_refuses_a_wrong_rewrite(wrong):
    tree = Source("x = 1\nassert a < b, m").tree
    check_rewrite(tree, "x = 1\nif not a < b: raise ValueError(m)", tree.body[1:], "ValueError", None)
    with pytest.raises(CannotFix):
        check_rewrite(tree, wrong, tree.body[1:], "ValueError", None)
