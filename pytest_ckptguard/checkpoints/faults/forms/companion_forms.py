"""Forms of the files beside the config: the tokenizer and the generation config."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.companions import beside, read_object
from pytest_ckptguard.checkpoints.faults.forms.restating import own_config
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.json_text import Json, dump, without

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_MATCHING_FLAGS = ("lstrip", "normalized", "rstrip", "single_word")
_GENERATION_DEFAULTS = {"output_attentions": False, "output_hidden_states": False, "use_cache": True}


def _other_merges(workspace: CaseWorkspace) -> Iterator[Change]:
    """The tokenizers library wrote each merge as "a b" until version 0.20, and as ["a", "b"] since."""
    name = beside(workspace, "tokenizer.json")
    document = read_object(workspace, name) or {}
    model = document.get("model")
    merges = model.get("merges") if isinstance(model, dict) else None
    if not (name and model and merges and isinstance(merges, list)):
        return
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    if all(isinstance(pair, list) and len(pair) == 2 and all(map(_has_no_space, pair)) for pair in pairs):
        target, other = ("strings", [" ".join(pair) for pair in pairs]) if pairs == merges else ("pairs", pairs)
        write = workspace.writer(lambda: {name: dump({**document, "model": {**model, "merges": other}})})
        detail = f"the first is {json.dumps(other[0])}, not {json.dumps(merges[0])}"
        yield Change(write, target, detail, MustMatch(Restatement("config")))


def _has_no_space(token: Any) -> bool:
    return isinstance(token, str) and " " not in token


def _other_special_tokens(workspace: CaseWorkspace) -> Iterator[Change]:
    """An object also says how its token is matched, so it repeats what ``tokenizer.json`` says of that token."""
    name = beside(workspace, "tokenizer_config.json")
    settings = read_object(workspace, name)
    if not (name and settings):
        return
    added = (read_object(workspace, beside(workspace, "tokenizer.json")) or {}).get("added_tokens")
    spellings: dict[str, Json] = {"objects": {}, "strings": {}}
    for token in added if isinstance(added, list) else ():
        if isinstance(token, dict) and token.keys() >= {"content", *_MATCHING_FLAGS}:
            whole = {"__type": "AddedToken"} | {key: token[key] for key in ("content", *_MATCHING_FLAGS)}
            for key in _SPECIAL_TOKENS:
                value = settings.get(key)
                if value == token["content"]:
                    spellings["objects"][key] = whole
                elif isinstance(value, dict) and without(value, "special") == whole:
                    spellings["strings"][key] = token["content"]
    for target, changed in spellings.items():
        if changed:
            write = partial(workspace.write, changes={name: dump({**settings, **changed})})
            detail = f"{name} has {target} under {', '.join(changed)}"
            yield Change(write, target, detail, MustMatch(Restatement("config", lambda: (False, True, "AddedToken"))))


def _no_generation_config(workspace: CaseWorkspace) -> Iterator[Change]:
    """Without the file, transformers takes the same settings from the config."""
    name = beside(workspace, "generation_config.json")
    document = read_object(workspace, name)
    if name is None or document is None:
        return
    own = {key: value for key, value in workspace.structure.config.items() if value is not None}
    config = _GENERATION_DEFAULTS | own_config(workspace) | own
    stated = without(document, "_from_model_config", "transformers_version")
    if all(stated.get(key) == config.get(key) for key in (*stated, "bos_token_id", "eos_token_id", "pad_token_id")):
        write = partial(workspace.write, changes={name: None})
        yield Change(write, "", f"{name} is absent", MustMatch(Restatement("config", document.values)))


FORMS = (
    Fault(
        "merges",
        "the merges in `tokenizer.json` are pairs and not strings, or the reverse",
        _other_merges,
        "the tokenizers library, which writes pairs since 0.20 and wrote strings before",
    ),
    Fault(
        "special-tokens",
        "a token such as `eos_token` is an object, or the reverse",
        _other_special_tokens,
        "transformers, whose earlier versions wrote objects, as in Llama 2",
    ),
    Fault(
        "no-generation-config",
        "`generation_config.json` only repeats the config, and is left out",
        _no_generation_config,
        "transformers before 4.26, and converters that do not copy the file",
    ),
)
