"""A refusal is the loader's own, and a right loader is not accused for the way in which it raises."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest
from engine_runs import GROW, verdicts
from safetensors.numpy import load_file

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signals")
needs_groups = pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")


def read(folder):
    return load_file(folder / "model.safetensors")


def on_wrong_shape(react):
    def loader(folder):
        tensors = read(folder)
        if tensors["embed.weight"].shape != (37, 16):
            react()
        return tensors

    return loader


def verdict_on(tmp_path, react, errors=(Exception,)):
    return verdicts(tmp_path, on_wrong_shape(react), "tensor-shape", [GROW], errors)[GROW]


def child(code, **options):
    return subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, **options)


def test_a_librarys_chance_error_is_incidental_whatever_its_class(tmp_path):
    assert verdict_on(tmp_path, lambda: np.linalg.inv(np.zeros((2, 2)))).verdict == "incidental"


def test_a_librarys_error_that_names_the_tensor_is_a_refusal(tmp_path):
    assert verdict_on(tmp_path, lambda: np.dtype("embed.weight")).verdict == "rejected"


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_refusal_that_only_wraps_an_assert_is_an_assert(tmp_path, is_hidden):
    def react():
        try:
            raise AssertionError
        except AssertionError as error:
            raise ValueError("embed.weight is wrong") from (None if is_hidden else error)

    assert verdict_on(tmp_path, react).verdict == "assert"


def test_an_assert_in_a_python_child_is_an_assert(tmp_path):
    assert verdict_on(tmp_path, lambda: child("assert False, 'embed.weight'", check=True)).verdict == "assert"


def test_a_childs_stderr_is_the_message_of_its_refusal(tmp_path):
    verdict = verdict_on(tmp_path, lambda: child("import sys; sys.exit('embed' '.weight is wrong')", check=True))
    assert (verdict.verdict, verdict.error.message) == ("rejected", "exit status 1: embed.weight is wrong")


@needs_signals
@pytest.mark.parametrize("way", ["checked", "wrapped", "by return code"])
def test_a_child_that_dies_of_a_signal_has_crashed(tmp_path, way):
    code = "import os, signal; os.kill(os.getpid(), signal.SIGFPE)"

    def react():
        try:
            done = child(code, check=way != "by return code")
        except subprocess.CalledProcessError as error:
            if way == "checked":
                raise
            raise ValueError("embed.weight is wrong") from error
        raise ValueError(f"embed.weight is wrong: {done.returncode}")

    verdict = verdict_on(tmp_path, react)
    assert (verdict.verdict, "SIGFPE" in verdict.detail) == ("crashed", True)


@needs_groups
@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([ValueError("embed.weight")], "rejected"),
        ([ValueError("no"), ValueError("embed.weight")], "rejected"),
        ([ValueError("embed.weight"), KeyError("x")], "wrong-error"),
        ([ValueError("embed.weight"), AssertionError()], "assert"),
    ],
)
def test_the_exceptions_inside_a_group_are_judged(tmp_path, errors, expected):
    async def fail(error):
        raise error

    async def check():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    assert verdict_on(tmp_path, lambda: asyncio.run(check()), errors=(ValueError,)).verdict == expected


def test_a_message_that_is_the_same_as_for_an_absent_file_is_vague(tmp_path):
    def loader(folder):
        try:
            return read(folder)
        except Exception:
            raise ValueError("File not found: model.safetensors") from None

    found = verdicts(tmp_path, loader, "file", ["file/cut-data:*"])
    assert [judgement.verdict for judgement in found.values()] == ["vague"]


@pytest.mark.parametrize(("is_strict", "expected"), [(False, "rejected"), (True, "wrong-error")])
def test_strict_errors_demand_the_projects_class_for_an_absent_file_too(tmp_path, is_strict, expected):
    found = verdicts(tmp_path, read, "file", ["file/absent:*"], strict_errors=is_strict)
    assert [judgement.verdict for judgement in found.values()] == [expected]


class Stream:
    def __init__(self, folder):
        self._folder = folder

    def __iter__(self):
        yield from refusing(self._folder).items()


async def stream(folder):
    for pair in refusing(folder).items():
        yield pair


def refuse():
    raise ValueError("embed.weight is wrong")


refusing = on_wrong_shape(refuse)


@pytest.mark.parametrize("loader", [Stream, stream])
def test_a_lazy_result_is_read(tmp_path, loader):
    assert verdicts(tmp_path, loader, "tensor-shape", [GROW])[GROW].verdict == "rejected"


class Opaque:
    pass


class LazyTensor:
    """As tinygrad's: numpy cannot read it, but it has a method that gives an array."""

    dtype = "float"

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def numpy(self):
        return self._array


@pytest.mark.parametrize(
    ("loader", "verdict", "words"),
    [
        (lambda folder: [LazyTensor(array) for _, array in sorted(read(folder).items())], "loaded", None),
        (lambda folder: None, "loaded-unchecked", "returned no result"),
        (lambda folder: [read(folder), Opaque()], "loaded-unchecked", "test_refusals.Opaque"),
        (lambda folder: [read(folder), str(folder)], "loaded-unchecked", "differs between two loads"),
        (lambda folder: json.loads((folder / "config.json").read_text()), "loaded-unchecked", "stays the same"),
    ],
)
def test_a_result_is_compared_or_the_verdict_says_why_not(tmp_path, loader, verdict, words):
    [found] = verdicts(tmp_path, loader, "valid", ["valid/odd-path"]).values()
    assert found.verdict == verdict
    assert words in found.detail if words else found.detail is None


def test_shards_that_load_as_another_model_are_a_gap(tmp_path):
    found = verdicts(tmp_path, lambda folder: load_file(min(folder.glob("*.safetensors"))), "index")
    assert {case: judgement.verdict for case, judgement in found.items()} == {"index/resharded": "changed"}
