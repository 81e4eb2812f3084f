"""The group ``tokens``: a token id or a tokenizer reaches past the vocabulary.

Published models do this, so the group runs only when a marker names it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.faults.companions import beside, read_object
from pytest_ckptguard.checkpoints.faults.config import with_value
from pytest_ckptguard.checkpoints.model.config_fields import VOCABULARY
from pytest_ckptguard.checkpoints.model.config_sizes import GGUF_TOKENS
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import Json, dump

_TOKEN = "<ckptguard-{}>"
_GGUF_COLUMNS = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_NAMES = ("vocab", "token", "embedding")
_ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def _vocabulary(workspace: CaseWorkspace) -> int | None:
    """The first id that is past the vocabulary by every account."""
    structure = workspace.structure
    sizes = [setting.value for setting in structure.settings if setting.field is VOCABULARY]
    if isinstance(structure.config.get(GGUF_TOKENS), list):
        sizes.append(len(structure.config[GGUF_TOKENS]))
    return max(sizes, default=None)


def _with_ids_past(config: Config, size: int) -> Iterator[tuple[str, Config]]:
    """Each key that holds a token id, with the config in which that id is ``size``."""
    for key, value in config.items():
        if key == "text_config" and isinstance(value, dict):
            yield from ((f"{key}.{name}", {**config, key: inner}) for name, inner in _with_ids_past(value, size))
        elif str(key).endswith("_token_id") and type(value) is int:
            yield key, with_value(config, (key,), size)
        elif str(key).endswith("_token_id") and isinstance(value, list):
            yield key, with_value(config, (key,), [*value, size])


def _ids_past(workspace: CaseWorkspace) -> Iterator[Change]:
    size = _vocabulary(workspace)
    if size is None:
        return

    def change(target: str, changes: Callable[[], Changes]) -> Change:
        key = target.rpartition(":")[2].rpartition(".")[2]
        detail = f"{target} is {size}, and the vocabulary ends at {size - 1}"
        return Change(workspace.writer(changes), target, detail, MustRefuse((key, *_NAMES), values=(str(size),)))

    for key, config in _with_ids_past(workspace.structure.config, size):
        yield change(key, partial(workspace.layout.with_config, config))
    name = beside(workspace, "generation_config.json")
    for key, config in _with_ids_past(read_object(workspace, name) or {}, size):
        yield change(f"{name}::{key}", partial(dict, {name: dump(config)}))


def _new_tokens(used: list[int], size: int) -> dict[str, int]:
    """Tokens up to the id ``size``. A tokenizer numbers added tokens itself, so no id may be left out."""
    return {_TOKEN.format(number): number for number in range(max(used, default=size - 1) + 1, size + 1)}


def _longer_tokenizer(document: Json, size: int) -> Json:
    vocabulary, added = document["model"]["vocab"], document.get("added_tokens") or []
    used = [
        *(vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]),
        *(t["id"] for t in added),
    ]
    more = [{"id": number, "content": token, **_ADDED} for token, number in _new_tokens(used, size).items()]
    return {**document, "added_tokens": [*added, *more]}


def _longer_map(document: Json, size: int) -> Json:
    return {**document, **_new_tokens(list(document.values()), size)}


def _longer_config(document: Json, size: int) -> Json:
    added = document["added_tokens_decoder"]
    more = {str(n): {"content": token, **_ADDED} for token, n in _new_tokens(list(map(int, added)), size).items()}
    return {**document, "added_tokens_decoder": {**added, **more}}


_TOKENIZERS: dict[str, Callable[[Json, int], Json]] = {
    "tokenizer.json": _longer_tokenizer,
    "vocab.json": _longer_map,
    "added_tokens.json": _longer_map,
    "tokenizer_config.json": _longer_config,
}


def _tokenizers_past(workspace: CaseWorkspace) -> Iterator[Change]:
    size = _vocabulary(workspace)
    if size is None:
        return
    detail = f"it has the id {size}, and the vocabulary ends at {size - 1}"
    values = (str(size), str(size + 1))
    for name, text in _longer_files(workspace, size):
        yield Change(partial(workspace.write, changes={name: text}), name, detail, MustRefuse(_NAMES, values=values))
    config = workspace.structure.config
    if isinstance(config.get(GGUF_TOKENS), list) and "token_embd.weight" in workspace.structure.tensors:
        longer = {key: [*config[key], config[key][-1]] for key in _GGUF_COLUMNS if config.get(key)}
        longer[GGUF_TOKENS] = [*config[GGUF_TOKENS], _TOKEN.format(size)]
        write = workspace.writer(lambda: workspace.layout.with_config({**config, **longer}))
        yield Change(write, GGUF_TOKENS, detail, MustRefuse(_NAMES, values=values))


def _longer_files(workspace: CaseWorkspace, size: int) -> Iterator[tuple[str, bytes]]:
    """A loader reads the tokenizer from the first of its files that exists, and then adds that of its settings."""
    has_main = False
    for file, lengthen in _TOKENIZERS.items():
        name = beside(workspace, file)
        document: Any = read_object(workspace, name)
        if name is None or document is None or (file == "vocab.json" and has_main):
            continue
        try:
            longer = lengthen(document, size)
        except (KeyError, TypeError, ValueError):  # a file of this name that is laid out in another way
            continue
        has_main = True
        if longer != document:
            yield name, dump(longer)
    name = beside(workspace, "vocab.txt")
    if name and not beside(workspace, "tokenizer.json"):
        lines = (workspace.layout.root / name).read_bytes().splitlines()
        more = [token.encode() for token in _new_tokens([len(lines) - 1], size)]
        if more:
            yield name, b"\n".join([*lines, *more, b""])


def _short_columns(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    for key in _GGUF_COLUMNS:
        if isinstance(config.get(key), list) and len(config[key]) > 1:
            changes = partial(workspace.layout.with_config, {**config, key: config[key][:-1]})
            yield Change(workspace.writer(changes), key, expected=MustRefuse((key.rpartition(".")[2], *_NAMES)))


FAULTS = (
    Fault("id-past-vocabulary", "a token id in the config or in `generation_config.json` is too large", _ids_past),
    Fault("tokenizer-past-vocabulary", "the tokenizer has one token more than the model", _tokenizers_past),
    Fault("list-short", "in GGUF, the last token has no score or no type", _short_columns),
)


SECTIONS = (Section("tokens", Kind.CONFIG, FAULTS),)
