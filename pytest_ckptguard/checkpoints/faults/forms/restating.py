"""Builds a form from another config or other tensors, and finds the config that forms restate."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    MustMatch,
    Restated,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import config_change, tensor_change
from pytest_ckptguard.checkpoints.faults.config import is_like_transformers, text_config
from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Tensor

Control = tuple[Config, Writer]  # the config that a form restates, where that is not the user's
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


def restating(
    workspace: CaseWorkspace,
    config: Config,
    target: str = "",
    control: Control | None = None,
    tensors: Mapping[str, Tensor] | None = None,
    of: Restated = "config",
    changes_precision: bool = False,
) -> Change:
    """The form that has ``config``, and ``tensors`` if they are given."""
    original, control_writer = control or (own_config(workspace), None)

    def unshared() -> list[Any]:
        return [value for _, value in set(values_in(original)) ^ set(values_in(config))]

    _, write = control_with(workspace, config, tensors)
    detail = config_change(original, config)
    return Change(
        write, target, detail, MustMatch(Restatement(of, unshared, changes_precision)), control=control_writer
    )


def storing(
    workspace: CaseWorkspace,
    replacements: Mapping[str, Tensor | None],
    restatement: Restatement,
    target: str = "",
    control: Writer | None = None,
) -> Change:
    """The form that has these tensors in place of the checkpoint's own. None leaves a tensor out."""
    detail = tensor_change(workspace.structure.tensors, replacements)
    return Change(replacing(workspace, replacements), target, detail, MustMatch(restatement), control=control)


def only_one_stores(tensors: Iterable[Tensor]) -> Restatement:
    """Only the form or only its control has these tensors."""
    return Restatement("tensors", lambda: map(Tensor.array, tensors))


def values_in(config: Config) -> Iterator[tuple[str, Any]]:
    """The numbers, texts and lists of integers in a config, each with its key."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from values_in(value)
        elif isinstance(value, int | float | str):
            yield key, value
        elif isinstance(value, list) and all(type(item) is int for item in value):
            yield key, tuple(value)
        elif isinstance(value, list):
            yield from ((key, item) for item in value if isinstance(item, str))


def control_with(workspace: CaseWorkspace, config: Config, tensors: Mapping[str, Tensor] | None = None) -> Control:
    """Return the control that has ``config``, and ``tensors`` if they are given."""
    root = workspace.structure.config
    whole = config if own_config(workspace) is root else {**root, "text_config": config}
    return config, workspace.writer(lambda: workspace.layout.with_config(whole, tensors))


def own_config(workspace: CaseWorkspace) -> Config:
    """The config that forms restate: that of the language model, if the root only holds those of several models."""
    root = workspace.structure.config
    inner = text_config(root)
    return inner if inner is not None and not root.keys() & {"hidden_size", *ROPE_KEYS} else root


def transformers_config(workspace: CaseWorkspace) -> Config:
    """The config if it is laid out as transformers does it, else an empty one."""
    config, layout = own_config(workspace), workspace.layout
    is_json = layout.config_file is not None and not layout.has_yaml_config
    is_named = is_like_transformers(config) and "text_config" not in config
    return config if is_json and is_named else {}
