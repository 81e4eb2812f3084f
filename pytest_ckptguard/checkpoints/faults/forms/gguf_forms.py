"""Forms in which a GGUF file states the same model in other keys or types."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.forms.restating import restating
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.gguf import ARCHITECTURE, Gguf
from pytest_ckptguard.formats.gguf.container import Pair, u32
from pytest_ckptguard.formats.gguf.rules import LENIENT_FORMS, SPARE
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.validator.gguf_types import UINT32, UINT64


def _gguf_lists(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    prefix = f"{config.get(ARCHITECTURE)}."
    keys = [prefix + key for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length")]
    layers = config.get(f"{prefix}block_count")
    lists = {key: [config[key]] * layers for key in keys if type(config.get(key)) is int and type(layers) is int}
    if lists:
        yield restating(workspace, {**config, **lists}, of="metadata")


def _gguf_wide_counts(workspace: CaseWorkspace) -> Iterator[Change]:
    def widened(pair: Pair) -> Pair:
        is_count = pair.key.endswith(("_count", "_count_kv", "_length")) and pair.raw.startswith(u32(UINT32))
        return Pair(pair.key, u32(UINT64) + pair.raw[4:] + bytes(4)) if is_count else pair

    stored = workspace.layout.format
    if isinstance(stored, Gguf):
        part = stored.parts[stored.file.name]
        wide = replace(part, pairs=tuple(map(widened, part.pairs)))
        if wide != part:
            write = workspace.writer(lambda: workspace.layout.placed({stored.file.name: wide.content()}))
            keys = ", ".join(pair.key for pair in wide.pairs if pair not in part.pairs)
            yield Change(write, detail=keys, expected=MustMatch(Restatement("metadata")))


def _lenient(rule: Rule) -> Fault:
    def changes(workspace: CaseWorkspace) -> Iterator[Change]:
        layout = workspace.layout
        expected = MustMatch(Restatement("metadata", lambda: [SPARE.array()]))
        for edit in rule.edits(layout.format) if isinstance(layout.format, Gguf) else ():
            yield Change(workspace.writer(partial(files, layout, edit)), detail=edit.target, expected=expected)

    def files(layout: Layout, edit: Edit) -> Changes:
        return layout.placed(edit.build(layout.format.folder))

    return Fault(rule.name, rule.summary, changes, rule.published_by)


FORMS = (
    *map(_lenient, LENIENT_FORMS),
    Fault(
        "per-layer-counts",
        "in GGUF, the heads and the feed-forward size are listed for each layer",
        _gguf_lists,
        "llama.cpp's converter, for models whose layers differ, such as OpenELM",
    ),
    Fault(
        "wide-counts",
        "in GGUF, the counts and lengths are of the type uint64",
        _gguf_wide_counts,
        "writers that follow the GGUF specification, which gives these keys as uint64",
    ),
)
