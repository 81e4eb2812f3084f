"""Lists every part that a checkpoint has, without asking a loader."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ckptguard.checkpoints.parts.part import SEPARATOR, Kind, Part
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import read_head
from pytest_ckptguard.formats.layout import CONFIG_SUFFIXES, Layout, is_side_file, is_text, read_config
from pytest_ckptguard.formats.pytorch.container import TorchSaved
from pytest_ckptguard.formats.pytorch.tree import find_config
from pytest_ckptguard.formats.registry import format_of, open_format
from pytest_ckptguard.formats.unknown import Unknown

ROOT_KEY = "."  # names the tensors that lie at the root of a file, beside whole state dicts


def find_candidates(layout: Layout) -> list[Part]:
    """The parts of the checkpoint, the default ones first. Each file belongs to one of them.

    Every config file is a ``SIDE_CONFIG`` here: which one describes a model depends on what the loader uses.
    """
    parts = list(_parts_of(layout, is_default=True))
    taken = {layout.name_of(name) for name in layout.format.files}
    bare = replace(layout, config=None, config_file=None)
    formats = {name: format_of(layout.root / name) for name in layout.names if name not in taken}
    recognised = {name: found for name, found in formats.items() if found}
    for name in sorted(recognised, key=lambda name: not recognised[name].is_index):
        if name in taken:
            continue
        try:
            stored = open_format(layout.root / name)
        except CheckpointError:
            continue  # a leftover such as a stale index; it is listed below as a plain file
        own = replace(bare, format=stored, config=stored.config)
        parts += _parts_of(own, is_default=False)
        taken.update(own.name_of(file) for file in stored.files)
    parts += [_plain_file(bare, name, name == layout.config_file) for name in layout.names if name not in taken]
    return sorted(parts, key=lambda part: (not part.is_default, part.name))


def with_bare_ids(used: Sequence[Part]) -> list[Part]:
    """Mark the parts whose ids need not name them. Only those in use count, so that a spare changes no id."""
    models = [part for part in used if Kind.TENSORS in part.kind and _holds_model(part)]
    if len(models) > 1:
        return list(used)

    def is_main(part: Part) -> bool:
        if not models or part.is_config_file:
            return part.is_default
        return part is models[0] or (part.file == models[0].file and bool(part.kind & (Kind.FILE | Kind.CONFIG)))

    return [replace(part, has_bare_ids=is_main(part)) for part in used]


def why_no_fault(part: Part) -> str:
    """Why damage to this part might leave it valid; empty for a part that can be damaged."""
    stored = part.layout.format
    if part.kind != Kind.FILE or part.is_default or not isinstance(stored, Unknown) or stored.why_unparsed:
        return ""
    if not read_head(stored.file):
        return "it is empty"
    if is_text(stored.file) and not _is_json_text(stored.file):
        return "it is text in no known format, which may still be valid after any damage"
    return ""


def may_be_weights(part: Part) -> bool:
    """Tells weights from what lies beside them, such as a tokenizer, metadata or the state of a training run."""
    stored = part.layout.format
    if part.is_default or len(stored.files) > 1:
        return True
    return not (Kind.OPTIMIZER in part.kind or is_side_file(part.file) or _is_json_text(stored.file))


def is_copy(part: Part, other: Part) -> bool:
    """Whether a loader could take ``other`` in place of ``part``: another format, precision or training step."""
    mine, theirs = part.layout.format.tensors, other.layout.format.tensors
    # Formats differ in whether they store tied tensors and buffers, so most of the tensors are enough.
    alike = [name for name in mine.keys() & theirs.keys() if mine[name].shape == theirs[name].shape]
    if 2 * len(alike) > len(mine):
        return True
    return Kind.FILE in other.kind and not why_no_fault(other) and _bare_name(part.file) == _bare_name(other.file)


def _bare_name(name: str) -> str:
    """The path without its numbers and suffixes, so that it is the same for each step and each format."""
    folder, file = posixpath.split(name)
    return re.sub(r"\d+", "", posixpath.join(folder, file.partition(".")[0] or file))


def _is_json_text(file: Path) -> bool:
    """Whether a file that is not named as a config holds JSON all the same, as Orbax's ``_METADATA`` does."""
    if not is_text(file) or file.name.lower().endswith(CONFIG_SUFFIXES):
        return False
    try:
        return isinstance(read_config(file), dict | list)
    except CheckpointError:
        return False


def _holds_model(part: Part) -> bool:
    """Tells a model from the state of a random generator, or from a best loss that was saved as a tensor."""
    has_weights = any(tensor.is_float and tensor.shape for tensor in part.layout.format.tensors.values())
    return part.is_default or (has_weights and may_be_weights(part))


def _parts_of(layout: Layout, is_default: bool) -> Iterator[Part]:
    """The part that one stored format is, and those inside it."""
    stored = layout.format
    file = layout.name_of(stored.file.name)
    keys = [*stored.state_dicts, *stored.optimizers]
    is_split = len(keys) > 1
    config_key = find_config(stored.root) if isinstance(stored, TorchSaved) else None
    kind = Kind.FILE | Kind.INDEX if stored.is_index else Kind.FILE
    if stored.config is not None and config_key is None:
        kind |= Kind.CONFIG
    if is_split:
        yield Part(file, kind, layout, is_default)
    elif keys == stored.optimizers and keys:
        yield Part(file, kind | Kind.OPTIMIZER, replace(layout, format=stored.at_key(keys[0])), is_default)
    else:
        yield Part(file, kind | Kind.TENSORS if stored.tensors else kind, layout, is_default)
    for key in keys if is_split else ():
        inner = Kind.OPTIMIZER if key in stored.optimizers else Kind.TENSORS
        is_chosen = inner is Kind.TENSORS and stored.key in (key, None)
        name = f"{file}{SEPARATOR}{key or ROOT_KEY}"
        view = layout if is_chosen and key == stored.key else replace(layout, format=stored.at_key(key))
        yield Part(
            name, inner, view, is_default and is_chosen, bare_prefix=f"{key}." if key and stored.key is None else ""
        )
    if config_key is not None:
        yield Part(f"{file}{SEPARATOR}{config_key}", Kind.CONFIG, layout, is_default)


def _plain_file(bare: Layout, name: str, is_default: bool) -> Part:
    stored = Unknown(bare.root / name)
    layout = replace(bare, format=stored)
    if name.lower().endswith(CONFIG_SUFFIXES):
        try:
            document = read_config(stored.file)
        except CheckpointError:
            document = None
        if isinstance(document, dict | list):
            config = document if isinstance(document, dict) else None
            return Part(name, Kind.SIDE_CONFIG, replace(layout, config=config, config_file=name), is_default)
    return Part(name, Kind.FILE, layout)
