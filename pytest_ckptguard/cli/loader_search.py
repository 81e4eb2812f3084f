"""Guess which of a project's functions read checkpoints, from what they call and from their names."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.guard.boundary import MODULE_LEVEL
from pytest_ckptguard.guard.source import Source, Unreadable, decode, read_bytes
from pytest_ckptguard.guard.statements import own_nodes, qualify, walk_statements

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
# A caller with such a name goes on with the load. Any other, such as train() or main(), only uses the model.
_LOADING_CALLER = re.compile(r"(\w*_)?(load|loader|restore|read|deserialize|from|open|import|convert|resume)(_\w*)?")
_IN_A_CHECKPOINT_MODULE = re.compile(r"(.*\.)?_*(load|read|restore)_\w+|\w*(Reader|Loader)\.__init__")
_CHECKING_HELPER = re.compile(r"(?<![a-z])(check|validate|verify|expect)(?![a-z])")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Function(NamedTuple):
    """A function or method with all that is nested in it, or the code outside every function."""

    calls: set[str]
    statements: list[ast.stmt]


def is_test(name: str) -> bool:
    return _TESTS.fullmatch(name) is not None


def find_loaders(root: Path, sources: Iterable[str]) -> dict[str, list[str]]:
    """Return the functions that load, by file. Examples, scripts and the like count only where no other file does."""
    candidates = [name for name in sources if not _DATA_SETS.fullmatch(name)]
    for is_aside in (False, True):
        names = (name for name in candidates if bool(_ASIDE.fullmatch(name)) == is_aside)
        found = {name: functions for name in names if (functions := _loading_functions(root, name))}
        if found:
            return found
    return {}


def _loading_functions(root: Path, name: str) -> list[str]:
    """Return those that read a checkpoint, those that go on with its load, and the helpers in which they check it."""
    try:
        data = read_bytes(str(root / name))
        if not _HINT.search(data):
            return []
        functions = _functions_of(Source(decode(data)).tree)
    except Unreadable:
        return []
    is_about_checkpoints = bool(_CHECKPOINT_PATH.search(name) or _CHECKPOINT_FILE.search(data))
    is_about_models = is_about_checkpoints or bool(_MODEL_NAME.search(name) or re.search(r"load(er)?\.py", name))

    def reads(qualified_name: str, function: _Function) -> bool:
        own_name = _own(qualified_name) if any(map(_is_work, function.statements)) else ""
        return bool(
            any(map(_CHECKPOINT_CALL.fullmatch, function.calls))
            or _CHECKPOINT_FUNCTION.fullmatch(own_name)
            or (is_about_models and any(map(_GENERAL_CALL.fullmatch, function.calls)))
            or (is_about_checkpoints and _GENERAL_FUNCTION.fullmatch(own_name))
        )

    loading = {name for name, function in functions.items() if reads(name, function)}
    if not loading:
        return []
    callees = {name: set(_callees(name, functions)) for name in functions}
    callers = {
        name: {other for other in functions if name in callees[other] and _LOADING_CALLER.fullmatch(_own(other))}
        for name in functions
    }
    if _CHECKPOINT_PATH.search(name):
        loading |= set(filter(_IN_A_CHECKPOINT_MODULE.fullmatch, functions))
    loading = _reached(loading, callers)
    helpers = _reached(loading - {MODULE_LEVEL}, callees)
    return sorted(loading | {name for name in helpers if _checks(name, functions[name])})


def _checks(name: str, function: _Function) -> bool:
    """A helper that only computes has nothing for the guard to find, and would lengthen the settings."""
    has_assert = any(isinstance(statement, ast.Assert) for statement in function.statements)
    return has_assert or bool(_CHECKING_HELPER.search(_own(name)))


def _functions_of(tree: ast.Module) -> dict[str, _Function]:
    functions: dict[str, _Function] = {}
    owners: dict[str | None, str] = {None: MODULE_LEVEL}  # by a holder's name: the outermost function around it
    for statement, holder in walk_statements(tree):
        owner = owners[holder]
        function = functions.setdefault(owner, _Function(set(), []))
        function.statements.append(statement)
        function.calls.update(_dotted_name(node.func) for node in own_nodes(statement) if isinstance(node, ast.Call))
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            name = qualify(holder, statement.name)
            owners[name] = name if owner == MODULE_LEVEL and isinstance(statement, _FUNCTIONS) else owner
    return functions


def _callees(caller: str, functions: Mapping[str, _Function]) -> Iterator[str]:
    """Give the functions of the same file that this one calls by name, or through ``self`` or ``cls``."""
    for call in functions[caller].calls:
        name = re.sub(r"^(self|cls)(?=\.)", caller.rpartition(".")[0], call)
        if name in functions:
            yield name


def _reached(start: set[str], links: Mapping[str, set[str]]) -> set[str]:
    reached, pending = set(start), list(start)
    while pending:
        new = links[pending.pop()] - reached
        reached |= new
        pending += new
    return reached


def _own(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]


def _dotted_name(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def _is_work(statement: ast.stmt) -> bool:
    """An abstract method has only a docstring, ``pass``, ``...`` or a ``raise``."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not (is_constant or isinstance(statement, ast.Pass | ast.Raise))
