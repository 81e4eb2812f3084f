"""Forms of the checkpoint's folder as a whole: a cache's links, a subfolder, and the steps of a training run."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import name_change
from pytest_ckptguard.checkpoints.faults.valid import takes_links, write_linked
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.content import Entry, Folder, Span

_STEP = re.compile(r"(?<![a-z])(?:step|checkpoint|ckpt|iter|iteration|epoch|samples)[-_=]?(\d+)(?!\d|-of-)", re.I)
_LONG_AGO = 1_000_000_000  # a time of change, in seconds


def step_of(name: str) -> str | None:
    """Return the number of the training step that a file's path names, as it is written there."""
    found = _STEP.search(name)
    return found and found[1]


def _steps(workspace: CaseWorkspace, parts: Sequence[Part]) -> list[str]:
    """The steps in order, if there are several and the loader takes its weights from the last alone."""
    steps = sorted(set(filter(None, map(step_of, workspace.layout.names))), key=int)
    used = {step_of(part.file) for part in parts if Kind.TENSORS in part.kind}
    return steps if len(steps) > 1 and used == {steps[-1]} else []


def _copies(workspace: CaseWorkspace, step: str, number: str) -> dict[str, Entry]:
    """The files of a step, with another text in the place of its number."""
    found = (_STEP.search(name) for name in workspace.layout.names if step_of(name) == step)
    return {
        f"{at.string[: at.start(1)]}{number}{at.string[at.end(1) :]}": Span.of(workspace.layout.root / at.string)
        for at in filter(None, found)
    }


def _step_order(workspace: CaseWorkspace, parts: Sequence[Part]) -> Iterator[Change]:
    def write(folder: Path) -> Path:
        moved = _copies(workspace, steps[-2], nines)
        gone = dict.fromkeys(name for name in workspace.layout.names if step_of(name) == steps[-2])
        path = workspace.write(folder, {**gone, **moved})
        for file in sorted(path.rglob("*"), reverse=True):
            step = step_of(file.relative_to(path).as_posix())
            if step == steps[-2] and file.is_dir():
                file.rmdir()
            elif step == nines:  # a loader may rightly go by the time of change
                os.utime(file, (_LONG_AGO, _LONG_AGO))
        return path

    steps = _steps(workspace, parts)
    nines = "9" * (len(steps[-1]) - 1) if steps else ""
    if steps and nines > steps[-1] and nines not in steps and not steps[-1].startswith("0"):
        detail = f"the step {steps[-2]} is called {nines}, and {steps[-1]} is still the last"
        yield Change(write, detail=detail, expected=MustMatch(Restatement("tensors")))


def _unfinished_step(workspace: CaseWorkspace, parts: Sequence[Part]) -> Iterator[Change]:
    def change(target: str, detail: str, files: Callable[[], dict[str, Entry]]) -> Change:
        return Change(workspace.writer(files), target, detail, MustMatch(Restatement("tensors")))

    steps = _steps(workspace, parts)
    if steps:
        following = str(int(steps[-1]) + 1).zfill(len(steps[-1]))
        name = next(iter(_copies(workspace, steps[-1], following)))
        folder = re.match(rf".*?{_STEP.pattern}(?=/)", name, re.I)
        if folder:
            yield change("empty", f"{folder[0]} is an empty folder", lambda: {folder[0]: Folder()})
            yield change(
                "temporary",
                f"{folder[0]}.tmp is a copy of the last step",
                partial(_copies, workspace, steps[-1], f"{following}.tmp"),
            )


def _no_empty_folders(workspace: CaseWorkspace, parts: Sequence[Part]) -> Iterator[Change]:
    if workspace.layout.empty_folders:
        folders = workspace.layout.empty_folders
        yield Change(partial(workspace.write, changes=dict.fromkeys(folders)), detail=", ".join(folders))


def _linked_graph(workspace: CaseWorkspace, parts: Sequence[Part]) -> Iterator[Change]:
    if not takes_links(workspace.layout):
        yield Change(partial(write_linked, workspace), detail="each file is a link into blobs/")


def _graph_in_subfolder(workspace: CaseWorkspace, parts: Sequence[Part]) -> Iterator[Change]:
    """Repositories keep an exported graph in ``onnx/``, and its config and tokenizer above that."""
    layout = workspace.layout
    stored = layout.format
    is_alone = sum(name.endswith(".onnx") for name in layout.names) == 1
    if stored.holds_graph and layout.config_file and stored.folder == layout.root and is_alone:
        moved = {f"onnx/{name}": Span.of(layout.root / name) for name in stored.files}
        detail = name_change(dict(zip(stored.files, moved, strict=True)))
        yield Change(partial(workspace.write, changes={**dict.fromkeys(stored.files), **moved}), detail=detail)


# Each gets the whole checkpoint, and the parts that the loader uses.
FORMS = (
    Fault(
        "step-order",
        "an earlier step of a run has a number that sorts last as text",
        _step_order,
        "training runs that do not pad their step numbers, as with the Trainer of transformers",
    ),
    Fault(
        "unfinished-step",
        "a run has begun to save one more step: its folder is empty, or ends in `.tmp`",
        _unfinished_step,
        "training runs that were stopped while they saved",
    ),
    Fault(
        "no-empty-folders",
        "the empty folders are gone, since Git and the Hub keep none",
        _no_empty_folders,
        "Git and the Hub, as with the `2_Normalize` folder of sentence-transformers",
    ),
    Fault(
        "onnx-links",
        "the files of an ONNX model are links, as in the Hugging Face cache",
        _linked_graph,
        "the Hugging Face cache",
    ),
    Fault(
        "onnx-subfolder",
        "an ONNX model is in `onnx/`, below its config",
        _graph_in_subfolder,
        "sentence-transformers, and models for Transformers.js",
    ),
)
