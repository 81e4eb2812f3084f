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
    "tuple": ("assert a, (b, c)", "if not a:\n    raise ValueError((b, c))"),
    "false": ("if a: assert False, m", "if a: raise ValueError(m)"),
    "comment": ("assert a, m  # why\n", "if not a:\n    raise ValueError(m)  # why\n"),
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
        ("n == next(items)", ", got n=3, next(items)=7"),
        ("d['w'] != d.pop('w')", ", got d['w']=1, d.pop('w')=1"),
        ("(k := next(items)) < n", ", got k=7, n=3"),
        ("n in d", ", got n=3"),
        ("n in {1, 2}", ", got n=3"),
        ("0 > n > missing.x", ", got n=3"),
        ("isinstance(n, str)", ", got type(n)=<class 'int'>"),
        ("all(k == n for k in d)", ", got d={'w': 1}"),
        ("d.get(n) is not None", ", got n=3"),
        ("f'layer{n}' in d", ", got n=3"),
        ("d[f'w{n:d}'[0]].real == n", ", got d[f'w{n:d}'[0]].real=1, n=3"),
        ("(k := n) == next(items)", ", got k=3, next(items)=7"),
        ("n.real % len(d) == 1", ", got n.real=3, len(d)=1"),
        ("isinstance(d['w'], str)", ", got type(d['w'])=<class 'int'>"),
        ("all(k == n for k in d.keys())", ", got d={'w': 1}"),
        (r"""'\n"{' in d""", ""),
    ],
)
def test_a_written_message_names_the_condition_and_the_values(condition, values):
    namespace = {}
    exec(rewritten(f"def load(d, n, items):\n    assert {condition}\n").text, namespace)
    with pytest.raises(ValueError, match="expected") as failure:
        namespace["load"]({"w": 1}, 3, iter([7]))
    assert str(failure.value) == f"expected {condition}{values}"


class Counter:
    """From another file, as far as the fixer can tell. Each read gives the next number."""

    reads = 0

    def read(self, *_):
        self.reads += 1
        return self.reads

    size = property(read)
    __getitem__ = __len__ = read


@pytest.mark.parametrize("read", ["counter.size", "counter['w']", "len(counter)"])
@pytest.mark.parametrize("form", ["{} == 5", "5 == {}", "{} % 2 == 0", "2 < {} < 9", "isinstance({}, str)", "not {}"])
@pytest.mark.parametrize("place", ["def load():\n    {}\nload()", "{}", "class Load:\n    {}"])
def test_a_message_reads_no_attribute_item_or_length_again(read, form, place):
    counter = Counter()
    with pytest.raises(ValueError, match="expected"):
        exec(rewritten(place.format(f"assert {form.format(read)}")).text, {"counter": counter})
    assert counter.reads == 1


def test_a_kept_value_hides_no_name():
    source = "def load(self, a, size):\n    assert self.size + self.type + self.error + a.size == size"
    text = rewritten(source, "struct.error").text
    assert re.findall(r"(\w+) :=", text) == ["size_2", "type_2", "error_2", "a_size"]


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
