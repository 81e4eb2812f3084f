"""Guess which of a project's source files read checkpoints, from what they call and from the names in them."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_ckptguard.guard.source import Source, Unreadable, decode, read_bytes

_TESTS = re.compile(r"(.*/)?((tests?|testing|test_utils)/.*|test_[^/]*|[^/]*_test(_\w+)?\.py|conftest\.py|setup\.py)")
_DATA_SETS = re.compile(r"(.*/)?(\w+_)?(datasets?|data_?loaders?)(_utils)?(/.*|\.py)")
_ASIDE = re.compile(r"(docs?|examples?|scripts|tools|build|dist)/.*|(.*/)?(benchmarks?|third_party|_?vendor(ed)?)/.*")

_VERB = r"(load|restore|read|deserialize)"
_NOUN = r"(weights?|checkpoints?|ckpt|state_dict|variables|safetensors?|gguf|onnx|pretrained|adapters?|lora|pytree)"
_HINT = re.compile(rb"load|restore|read|deserialize|open|Reader|from_|iter_")
# These read a checkpoint wherever they stand.
_CHECKPOINT_CALL = re.compile(
    r"(torch|torch\.jit|mx|onnx|paddle|dcp|safetensors(\.\w+)?)\.load"
    r"|(.*\.)?_?(safe_open|load_file|load_state_dict|GGUFReader|msgpack_restore"
    r"|(load|open|read)_(safetensors|tensor|gguf|checkpoint))"
)
_CHECKPOINT_FUNCTION = re.compile(
    rf"_*((\w+_)?(load|restore)_(\w+_)?{_NOUN}(_\w+)?|(read|iter)_(\w+_)?{_NOUN}|(\w+_)?{_NOUN}_(load|restore)"
    r"|from_(pretrained|checkpoint|single_file)|load_model(_from_\w+)?|(load|read|iter)_(\w+_)?tensors?)"
)
# These read any kind of file, so they count only where the code is about checkpoints.
_GENERAL_CALL = re.compile(r"(np|jnp|numpy|pickle|joblib)\.load|h5py\.File|(ts|tensorstore)\.open")
_GENERAL_FUNCTION = re.compile(rf"_*((async|safe)_)?{_VERB}(_(async|file|header|index|arrays?|shards?|state|params))?")
_CHECKPOINT_PATH = re.compile(r"checkpoint|ckpt|weight|saving|serializ|safetensors|gguf")
_MODEL_NAME = re.compile(r"model|param|weight|checkpoint|ckpt")
_CHECKPOINT_FILE = re.compile(rb"""\.(safetensors|gguf|npz|ckpt|pth?|h5|msgpack)["']""")


def is_test(name: str) -> bool:
    return _TESTS.fullmatch(name) is not None


def find_loaders(root: Path, sources: Iterable[str]) -> list[str]:
    """Return the files that read checkpoints. Examples, scripts and the like count only where no other file does."""
    candidates = [name for name in sources if not _DATA_SETS.fullmatch(name)]
    main = [name for name in candidates if not _ASIDE.fullmatch(name) and _reads_checkpoints(root, name)]
    return main or [name for name in candidates if _ASIDE.fullmatch(name) and _reads_checkpoints(root, name)]


def _reads_checkpoints(root: Path, name: str) -> bool:
    try:
        data = read_bytes(str(root / name))
        if not _HINT.search(data):
            return False
        nodes = list(ast.walk(Source(decode(data)).tree))
    except Unreadable:
        return False
    calls = [_dotted_name(node.func) for node in nodes if isinstance(node, ast.Call)]
    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    functions = [node.name for node in definitions if _has_work(node)]
    if any(map(_CHECKPOINT_CALL.fullmatch, calls)) or any(map(_CHECKPOINT_FUNCTION.fullmatch, functions)):
        return True
    is_about_checkpoints = _CHECKPOINT_PATH.search(name) or _CHECKPOINT_FILE.search(data)
    if any(map(_GENERAL_CALL.fullmatch, calls)):
        return bool(is_about_checkpoints or _MODEL_NAME.search(name) or re.search(r"load(er)?\.py", name))
    return bool(is_about_checkpoints) and any(map(_GENERAL_FUNCTION.fullmatch, functions))


def _dotted_name(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def _has_work(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """An abstract method has only a docstring, ``pass``, ``...`` or a ``raise``."""
    working = (node for node in function.body if not isinstance(node, ast.Pass | ast.Raise))
    return any(not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)) for node in working)
