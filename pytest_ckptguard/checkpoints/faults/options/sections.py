"""The cases of the group ``options``: each sibling, written in the format and the dtypes of the user's checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import Case, Fault, MustCompute, NoCases, Subject, WholeSection
from pytest_ckptguard.checkpoints.faults.file import spare_weights
from pytest_ckptguard.checkpoints.faults.options.cache import require_transformers, siblings_of
from pytest_ckptguard.checkpoints.faults.tensors import is_quantised
from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.model.siblings import CONTROL, Sibling, Siblings
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.tensor import Tensor

GROUP = "options"
FAULTS = (
    Fault(CONTROL, "the family's own config, with weights in which every option has a visible effect"),
    Fault("FIELD:VALUE", "the same with one option changed, such as `hidden_act:gelu` or `rope_type:yarn`"),
)
_PUBLISHED_BY = {
    "rope_type": "releases and fine-tunes with another length of context",
    "rope_theta": "releases and fine-tunes with another length of context",
    "tie_word_embeddings": "families whose small models are tied, and whose large ones are not",
    "num_key_value_heads": "families whose sizes group their heads differently",
    "head_dim": "pruned and distilled models",
}
_ROPE_TABLE = re.compile(r"freq|_cached$")


def option_cases(subject: Subject) -> Iterator[Case]:
    """Give the control and each option. A test without token ids gets only the options that add tensors."""
    require_transformers()
    layout = _model_layout(subject)
    inputs = Inputs.for_model(layout)
    shapes = {name: tensor.shape for name, tensor in layout.format.tensors.items()}
    siblings = siblings_of(layout.config or {}, shapes, inputs, subject.project)
    if siblings.why_none:
        raise NoCases(siblings.why_none)
    write = partial(_write, subject.workspace, layout, siblings)
    for sibling in siblings.members:
        if subject.has_token_ids or sibling.added:
            yield Case(
                GROUP,
                sibling.field,
                sibling.value,
                sibling.description,
                partial(write, sibling),
                MustCompute(sibling, siblings, inputs, write),
                role=sibling.field,
                published_by=_PUBLISHED_BY.get(sibling.field, ""),
            )


def _model_layout(subject: Subject) -> Layout:
    """Return the one model that the loader uses, with its config. Raises NoCases unless transformers could load it."""
    layout = subject.workspace.layout
    models = [part for part in subject.parts if Kind.TENSORS in part.kind and not part.needs_evidence]
    configs = [part.name for part in subject.parts if Kind.CONFIG in part.kind and part.is_config_file]
    if len(models) > 1:
        raise NoCases(f"the loader uses several sets of weights, such as {models[0].name} and {models[1].name}")
    layout = replace(layout, format=models[0].layout.format) if models else layout
    if layout.config_file is None or not layout.config or layout.format.holds_graph or not layout.format.tensors:
        raise NoCases(
            "the checkpoint is no folder with the weights and the config.json of a transformers model. "
            "If it is converted from one, start from that, and convert it in the test"
        )
    if configs and layout.config_file not in configs:
        raise NoCases(f"the loader takes its config from {configs[0]}, and transformers from {layout.config_file}")
    matrices = (tensor for name, tensor in layout.format.tensors.items() if name.endswith("weight"))
    if is_quantised(layout.config) or any(not tensor.is_float or tensor.dtype.itemsize < 2 for tensor in matrices):
        raise NoCases("the checkpoint is quantised. Add a family that has the same model in floats")
    return layout


def _write(workspace: CaseWorkspace, layout: Layout, siblings: Siblings, sibling: Sibling, folder: Path) -> Path:
    """Write a sibling. Its tokenizer and other files are the user's."""
    own = layout.format.tensors
    usual = Counter(tensor.dtype for tensor in own.values() if tensor.is_float).most_common(1)[0][0]
    # What the user's checkpoint stores and transformers does not use, such as a pooler, stays if it still fits.
    extras = () if siblings.is_shrunk else own.keys() - siblings.members[0].tensors.keys()
    tensors = {name: own[name] for name in extras if not _ROPE_TABLE.search(name)}
    for name, array in sibling.tensors.items():
        dtype = own[name].dtype if name in own else usual if array.dtype.kind == "f" else array.dtype
        tensors[name] = Tensor.of(array.astype(dtype, copy=False))
    ordered = {name: tensors[name] for name in (*own, *tensors) if name in tensors}
    widest_first = dict(sorted(ordered.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps all aligned
    spares = dict.fromkeys(spare_weights(layout))  # they would hold another model
    return workspace.write(folder, spares | layout.with_config(sibling.config, widest_first))


SECTIONS = (WholeSection(GROUP, FAULTS, option_cases),)
