import pytest
from guard_projects import needs_posix, scan, write

from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.settings.values import Settings

ENGINE = """
    assert top
    class Engine:
        @cache
        async def load_weights(self):
            assert a
            def part():
                assert b
        def run(self):
            assert c
"""


@pytest.fixture
def root(tmp_path):
    write(
        tmp_path,
        {
            "src/zoo/__init__.py": "raise SystemExit('imported')",
            "src/zoo/engine.py": ENGINE,
            "src/zoo/families/a/loader.py": "assert a",
            "src/zoo/families/b/deep/loader.py": "assert b",
            "src/zoo/families/b/notes.txt": "assert b",
            "src/zoo/families/env/pyvenv.cfg": "",
            "src/zoo/families/env/loader.py": "assert no",
        },
    )
    return tmp_path


@pytest.mark.parametrize(
    ("boundary", "exclude", "expected"),
    [
        (["src/zoo/families/*/loader.py"], [], ["a"]),
        (["src/**/loader.py"], [], ["a", "b"]),
        (["./src/zoo/families/"], [], ["a", "b"]),
        (["src/zoo/families/*"], ["src/zoo/families/b"], ["a"]),
        (["zoo.families"], ["zoo.families.a.loader"], ["b"]),
        (["zoo.families.*.loader", "src/zoo/families/a"], [], ["a"]),
        (["zoo.engine::Engine.load_*"], [], ["a", "b"]),
        (["zoo.engine::Engine::run"], [], ["c"]),
        (["zoo.engine::Engine"], ["zoo.engine::Engine.load_weights.<locals>.part"], ["a", "c"]),
        (["src/zoo/engine.py::<module>"], [], ["top"]),
        (["src/zoo/engine.py"], ["src/zoo/*.py::Engine"], ["top"]),
    ],
)
def test_forms_of_entries(root, boundary, exclude, expected):
    findings, problems = scan(root, boundary, exclude)
    assert ([finding.key for finding in findings], problems) == (expected, [])


@pytest.mark.parametrize(
    ("boundary", "exclude", "words"),
    [
        (["src/zoo/gone/*.py"], [], "`boundary` entry 'src/zoo/gone/*.py' matches no Python file"),
        (["zoo"], ["zoo.gone"], "`exclude` entry 'zoo.gone' matches no Python file"),
        (["zoo.engine::load_weights"], [], "did you mean 'Engine.load_weights'?"),
        (["zoo.engine"], ["src"], "takes everything out"),
        (["zoo.engine::Engine.run"], ["zoo.engine::Engine"], "takes everything out"),
    ],
)
def test_an_entry_that_checks_nothing_is_a_problem(root, boundary, exclude, words):
    [problem] = scan(root, boundary, exclude).problems
    assert words in problem


@needs_posix
def test_a_link_loop_gives_each_file_once_under_its_own_name(root):
    (root / "src/zoo/families/a/again").symlink_to("..")
    (root / "src/zoo/families/0.py").symlink_to("a/loader.py")
    assert [finding.path for finding in scan(root, ["src/zoo/families"]).findings] == [
        "src/zoo/families/a/loader.py",
        "src/zoo/families/b/deep/loader.py",
    ]


def test_questions_about_a_file(root):
    boundary = Boundary.resolve(Settings(root, boundary=("zoo.engine::Engine.run", "zoo.families.a")))
    engine = root / "src/zoo/engine.py"
    assert boundary.touches(engine)
    assert not boundary.touches(root / "src/zoo/__init__.py")
    assert [boundary.covers(engine, name) for name in ("Engine.run", "Engine", None)] == [True, False, False]
    assert [region.path for region in boundary.regions_in([engine, root / "src/zoo/fam"])] == [str(engine)]
