"""Finds out which parts of a checkpoint a loader uses, by loading the checkpoint with one part changed.

Most parts cost two loads. The first shows whether the loader reads the part at all, and the second depends on
the first. For ``model.safetensors`` with a copy in half precision beside it:

    model.safetensors       as junk: refused        with other values: another result    used
    model.fp16.safetensors  as junk: same result    with other values: same result       not used

Taking the first file away would have shown nothing for certain, since a loader may rightly turn to the copy.
"""

import copy
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import partial

from pytest_ckptguard.checkpoints.model.structure import ModelStructure
from pytest_ckptguard.checkpoints.model.tensor_names import place_of
from pytest_ckptguard.checkpoints.parts import probes
from pytest_ckptguard.checkpoints.parts.candidates import (
    find_candidates,
    is_copy,
    may_be_weights,
    why_no_fault,
    with_bare_ids,
)
from pytest_ckptguard.checkpoints.parts.pairing import pair_configs
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.errors import CannotBuild, CheckpointError, SettingsError
from pytest_ckptguard.formats.base import Extent
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.unknown import Unknown

MAX_PARTS = 500
MAX_ROLES = 1500  # in one part

# Loads what the writer writes; the string describes it. Returns whether it loaded, and whether the result equals the
# control's. That is None where results cannot be compared, or where the control's own result varies.
TryLoad = Callable[[str, Writer], tuple[bool, bool | None]]

_NOT_NAMED = "the setting `parts` does not name it"
_UNREAD = "the loader does not use it, as far as its result shows: that is the same when it is damaged"
_UNNOTICED = "the loader takes the checkpoint when it is damaged, and there is no result that could show a difference"
_NOTHING_INSIDE = "the loader uses none of the state dicts in it"
INDEX_UNREAD = "the loader finds the shards without reading their index"


@dataclass(frozen=True)
class Discovery:
    """The parts to damage, and the reason for each file or state dict that is left alone."""

    parts: Sequence[Part]
    reasons: dict[str, str]


def discover(workspace: CaseWorkspace, try_load: TryLoad, globs: Sequence[str] = ()) -> Discovery:
    """Find the parts that the loader uses, or take those that ``globs`` name. The control must load.

    Raises SettingsError for a glob that matches nothing, and CheckpointError for a checkpoint past a limit.
    """
    candidates = find_candidates(workspace.layout)
    damageable = [part for part in candidates if not why_no_fault(part)]
    trials = _Trials(workspace, try_load)
    used = _within_limits(_named(candidates, globs)) if globs else trials.used_among(_within_limits(damageable))
    parts = pair_configs(with_bare_ids(used))
    listed = {name for part in parts for name in part.listed_names}
    unused = [part for part in candidates if listed.isdisjoint(part.listed_names)]
    spares = trials.spares(parts, unused)
    if spares:
        names = tuple(name for name in workspace.layout.names if name not in spares)
        parts = [replace(part, layout=replace(part.layout, names=names)) for part in parts]
        unused = [part for part in unused if part.file not in spares]
    parts = [replace(part, is_optional=trials.is_optional(part, unused)) for part in parts]
    reasons: dict[str, str] = {}
    for part in candidates:
        reason = _NOT_NAMED if globs else why_no_fault(part) or trials.reasons.get(part.name, _NOTHING_INSIDE)
        reasons |= {name: reason for name in part.listed_names if name not in listed}
    return Discovery(parts, reasons)


class _Effect(Enum):
    """What a change to a part did to the load."""

    REFUSED = auto()
    CHANGED = auto()
    SAME = auto()
    UNKNOWN = auto()  # it loaded, and results cannot be compared

    @property
    def is_noticed(self) -> bool:
        return self in (_Effect.REFUSED, _Effect.CHANGED)


class _Trials:
    """Tries parts on the loader, and keeps what the loads showed, by the name of the part."""

    def __init__(self, workspace: CaseWorkspace, try_load: TryLoad) -> None:
        self._workspace = workspace
        self._try_load = try_load
        self.reasons: dict[str, str] = {}
        self._absent: dict[str, _Effect] = {}
        self._values: dict[str, _Effect] = {}

    def used_among(self, parts: Sequence[Part]) -> list[Part]:
        """Those of ``parts`` that the loader uses. A file of several state dicts is used if one of them is."""
        configs, stores = _configs(parts), _stores(parts)
        used = [part for part in map(self._try_config, configs) if part]
        if len(stores) == 1 and Kind.INDEX not in stores[0].kind:
            # The only weights always get their cases. A trial tells a loader that reads nothing at all.
            weights = stores if len(used) == len(configs) or self._try(stores[0]) else []
        else:
            weights = self._without_idle([part for part in map(self._try, stores) if part])
        if not weights:
            # A loader that notices no damage to any weights is at fault, and so is one that notices none at all.
            weights = [part for part in (stores if used else stores + configs) if part.is_default]
        return _with_their_files(used + weights, parts)

    def spares(self, used: Sequence[Part], unused: Sequence[Part]) -> set[str]:
        """Find the other weights that lie beside the used ones or copy them, if the loader does without them.

        The cases leave them out. Damage beside a whole spare would be no fault, and a spare would change the ids.
        """
        files = {part.file for part in used}
        stores = [part for part in used if Kind.FILE in part.kind]

        def is_spare(part: Part) -> bool:
            if part.file in files or Kind.FILE not in part.kind or why_no_fault(part) or not may_be_weights(part):
                return False
            if any(posixpath.dirname(store.file) == posixpath.dirname(part.file) for store in stores):
                return True
            # A copy in another folder stays if the loader turns to it, as to an earlier training step.
            return any(is_copy(store, part) and self._absence(store) is _Effect.REFUSED for store in stores)

        spares = {name for part in filter(is_spare, unused) for name in part.listed_names}
        if not spares or self._effect("the spare weights left out", lambda: dict.fromkeys(spares)).is_noticed:
            return set()
        return spares

    def is_optional(self, part: Part, unused: Sequence[Part]) -> bool:
        """Decide whether a loader may do without a part that it uses."""
        has_copy = not part.is_config_file and any(is_copy(part, other) for other in unused if other.file != part.file)
        absent = self._absence(part) if has_copy and Kind.FILE in part.kind else self._absent.get(part.name)
        if absent in (_Effect.REFUSED, _Effect.SAME):
            return absent is _Effect.SAME
        if part.is_config_file:
            # Defaults can stand in for any config but one that gives the sizes of a model.
            structure = ModelStructure(part.layout)
            sizes = [*structure.settings, *structure.matched_sizes] if Kind.CONFIG in part.kind else []
            return not any(size.is_confirmed for size in sizes)
        return has_copy or not may_be_weights(part)

    def _try_config(self, part: Part) -> Part | None:
        """The config as the loader uses it, or None."""
        effect = self._load(part, "as junk", probes.as_junk)
        if effect.is_noticed and part.is_config_file:
            return self._unless_only_opened(part)
        if not effect.is_noticed and part.layout.config:
            # A loader that swallows the error may fall back on defaults that happen to be right.
            effect = self._load(part, "with other integers", probes.with_other_integers)
        return self._note(part, effect)

    def _unless_only_opened(self, part: Part) -> Part:
        """Ask for evidence where a file must be well-formed and no more, as a check of the whole folder demands."""
        if self._absence(part).is_noticed:
            return part
        others = {"with other contents": probes.with_other_contents}
        if part.layout.config:
            others["with other integers"] = probes.with_other_integers
        is_read = any(self._load(part, how, probe).is_noticed for how, probe in others.items())
        return replace(part, needs_evidence=not is_read)

    def _try(self, part: Part) -> Part | None:
        """The part as the loader uses it, or None."""
        if isinstance(part.layout.format, Unknown):
            return self._try_unparsed(part)
        junk = self._load(part, "as junk", probes.as_junk)
        if Kind.INDEX in part.kind and not junk.is_noticed:
            self.reasons[part.name] = INDEX_UNREAD
            shards = self._load(part, "with junk in its shards", probes.with_junk_shards)
            return self._note(replace(part, kind=part.kind & ~Kind.INDEX), shards)
        if Kind.TENSORS in part.kind and junk is not _Effect.UNKNOWN:
            second = self._values[part.name] = self._load(part, "with other values", probes.with_other_values)
        else:
            second = self._absence(part)
        if junk.is_noticed:
            is_side_file = part.name in self._absent and Kind.FILE in part.kind and not may_be_weights(part)
            return self._unless_only_opened(part) if is_side_file else part
        # A loader may demand the key of an optimizer, and never read its state.
        return self._note(part, junk if Kind.OPTIMIZER in part.kind else second)

    def _try_unparsed(self, part: Part) -> Part | None:
        cut = self._load(part, "without its last byte", probes.without_last_byte)
        second = self._load(part, "as junk", probes.as_junk) if cut is _Effect.SAME else self._absence(part)
        if cut.is_noticed:
            return replace(part, needs_evidence=not (second.is_noticed or may_be_weights(part)))
        # The loader may read only the start of the file, as with a database, and then no cut is sure to be a fault.
        stored = copy.copy(part.layout.format)
        stored.files = {**stored.files, stored.file.name: Extent(0, 1)}
        return self._note(replace(part, layout=replace(part.layout, format=stored)), second)

    def _without_idle(self, parts: list[Part]) -> list[Part]:
        """Sort out the weights that the loader only opens, as a check of the whole folder does."""
        telling = [part for part in parts if self._values.get(part.name) is _Effect.CHANGED]
        kept = []
        for part in parts:
            source = next((other.name for other in telling if is_copy(part, other)), None)
            if not telling or self._values.get(part.name) is not _Effect.SAME:
                kept.append(part)
            elif source:
                self.reasons[part.name] = f"the loader opens it, but its result shows only {source}, which is like it"
            else:
                kept.append(replace(part, needs_evidence=True))
        return kept

    def _absence(self, part: Part) -> _Effect:
        if part.name not in self._absent:
            self._absent[part.name] = self._load(part, "left out", probes.removed)
        return self._absent[part.name]

    def _note(self, part: Part, effect: _Effect) -> Part | None:
        if effect.is_noticed:
            return part
        self.reasons[part.name] = _UNREAD if effect is _Effect.SAME else _UNNOTICED
        return None

    def _load(self, part: Part, how: str, probe: Callable[[Part], Changes]) -> _Effect:
        return self._effect(f"{part.name} {how}", partial(probe, part))

    def _effect(self, name: str, changes: Callable[[], Changes]) -> _Effect:
        try:
            loaded, is_same = self._try_load(name, self._workspace.writer(changes))
        except CannotBuild:
            return _Effect.UNKNOWN
        if not loaded:
            return _Effect.REFUSED
        return {True: _Effect.SAME, False: _Effect.CHANGED, None: _Effect.UNKNOWN}[is_same]


def _configs(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.kind in (Kind.CONFIG, Kind.SIDE_CONFIG)]


def _stores(parts: Sequence[Part]) -> list[Part]:
    """The parts that hold data: neither the configs, nor a file that only wraps other parts."""
    wrappers = {part.file for part in parts if part.file != part.name and Kind.CONFIG not in part.kind}
    return [part for part in parts if part.kind not in (Kind.CONFIG, Kind.SIDE_CONFIG) and part.name not in wrappers]


def _with_their_files(used: Sequence[Part], parts: Sequence[Part]) -> list[Part]:
    """The used parts and the files that wrap them, in the order of ``parts``."""
    by_name = {part.name: part for part in used}
    files = {part.file for part in used}
    return [by_name.get(part.name, part) for part in parts if part.name in by_name or part.name in files]


def _named(candidates: Sequence[Part], globs: Sequence[str]) -> list[Part]:
    """The parts that the globs name. A file stands for all that is in it, and a shard for its index."""
    names = {part.name: {part.file, *part.listed_names} for part in candidates}
    chosen = set()
    for glob in globs:
        forms = (glob, glob.replace("**/", ""), f"{glob.rstrip('/')}/*")
        found = {
            part
            for part, own in names.items()
            if glob in own or any(fnmatchcase(name, form) for name in own for form in forms)
        }
        if not found:
            shown = ", ".join(list(names)[:12]) + (", ..." if len(names) > 12 else "")
            raise SettingsError(f"`parts` has {glob!r}, which matches no part of the checkpoint. It has: {shown}")
        chosen |= found
    return [part for part in candidates if part.name in chosen]


def _within_limits(parts: Sequence[Part]) -> Sequence[Part]:
    if len(parts) > MAX_PARTS:
        raise CheckpointError(
            f"the checkpoint has {len(parts):,} parts, and the limit is {MAX_PARTS}. "
            "Use a smaller one, or name the files to damage in the setting `parts`"
        )
    for part in parts:
        roles = {place_of(name).role for name in part.layout.format.tensors} if Kind.TENSORS in part.kind else ()
        if len(roles) > MAX_ROLES:
            raise CheckpointError(
                f"{part.name} has {len(roles):,} roles of tensors, and the limit is {MAX_ROLES:,}. "
                "Each role gets cases of its own, so use a model with fewer kinds of tensors"
            )
    return parts
