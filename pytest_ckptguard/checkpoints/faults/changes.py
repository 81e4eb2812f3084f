"""Says in words what a form changes, and skips a change that cannot be confirmed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import Change
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.support.text import shortened

_MOST_SHOWN = 3
_LONGEST_VALUE = 80


def skipped_for(why: str, change: Change) -> Change:
    """Return a change that keeps its id and is never written. With no reason, return it as it is."""

    def write(folder: Path) -> Path:
        raise CannotBuild(why)

    return change._replace(write=write, control=None) if why else change


def config_change(old: Config, new: Config) -> str:
    """Describe a change of a config, as in "head_dim is left out; rope_theta is 137.0, not 10000.0"."""
    return _first_few(_field_changes(old, new, ""), _MOST_SHOWN)


def tensor_change(stored: Mapping[str, Tensor], replacements: Mapping[str, Tensor | None]) -> str:
    """Describe the tensors that are added or replaced, and those that None leaves out."""
    added = (f"{name} is added" for name, new in replacements.items() if new and name not in stored)
    gone = (f"{name} is left out" for name, new in replacements.items() if not new and name in stored)
    pairs = (
        (name, _kind_of(stored[name]), _kind_of(new)) for name, new in replacements.items() if new and name in stored
    )
    others = (f"{name} is {new}, not {old}" for name, old, new in pairs if new != old)
    return "; ".join(filter(None, (_first_few(clauses, 1) for clauses in (added, gone, others))))


def name_change(new_names: Mapping[str, str]) -> str:
    """Describe a renaming of tensors or files."""
    return _first_few((f"{old} is called {new}" for old, new in new_names.items() if new != old), 1)


def _first_few(clauses: Iterable[str], count: int) -> str:
    found = list(clauses)
    return "; ".join(found[:count]) + (f" (and {len(found) - count:,} more)" if len(found) > count else "")


def _field_changes(old: Config, new: Config, scope: str) -> Iterator[str]:
    for key in {**old, **new}:
        if key not in new:
            yield f"{scope}{key} is left out"
        elif key not in old:
            yield f"{scope}{key} is added as {_shown(new[key])}"
        elif isinstance(old[key], dict) and isinstance(new[key], dict):
            yield from _field_changes(old[key], new[key], f"{scope}{key}.")
        elif old[key] is not new[key] and (old[key] != new[key] or type(old[key]) is not type(new[key])):
            yield f"{scope}{key} is {_shown(new[key])}, not {_shown(old[key])}"


def _shown(value: object) -> str:
    return shortened(json.dumps(value, default=str, skipkeys=True), _LONGEST_VALUE)


def _kind_of(tensor: Tensor) -> str:
    return f"{tensor.type_name} of shape {tensor.shape}"
