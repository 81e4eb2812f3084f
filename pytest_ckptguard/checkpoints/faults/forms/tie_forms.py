"""Forms that store a tensor which the model uses twice under other names, or under all of them."""

from collections.abc import Iterator

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import skipped_for
from pytest_ckptguard.checkpoints.faults.config import is_like_transformers
from pytest_ckptguard.checkpoints.faults.forms.restating import storing
from pytest_ckptguard.checkpoints.faults.tensors import is_quantised, replacing
from pytest_ckptguard.checkpoints.faults.tied_head import TIE_FLAG, TiedHead
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.gguf import Gguf


def _other_ties(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model is None:
        return
    embedding = model.embedding
    restatement = Restatement("tensors")
    forms = {
        "head-omitted": model.writer(is_tied=True, head=None),
        "head-stored": model.writer(is_tied=True, head=embedding),
        "embedding-omitted": model.writer(is_tied=True, head=embedding, with_embedding=False),
        "untied-copy": model.writer(is_tied=False, head=embedding),
    }
    as_tied = "head-stored" if model.head_name in workspace.structure.tensors else "head-omitted"
    control = forms.pop(as_tied if model.is_tied else "untied-copy")
    details = {
        "head-omitted": f"{TIE_FLAG} is true, and {model.head_name} is left out",
        "head-stored": f"{TIE_FLAG} is true, and {model.head_name} is stored too",
        "embedding-omitted": f"{TIE_FLAG} is true, and {model.head_name} is stored in place of {model.embedding_name}",
        "untied-copy": f"{TIE_FLAG} is false, and {model.head_name} is a copy of {model.embedding_name}",
    }
    for target, write in forms.items():
        change = Change(write, target, details[target], MustMatch(restatement))
        yield skipped_for(model.why_unsure, change._replace(control=None if model.is_tied else control))


def _shared_embedding(workspace: CaseWorkspace) -> Iterator[Change]:
    """Writers of safetensors keep one name of a shared tensor, and which one has changed between versions."""
    config, tensors = workspace.structure.config, workspace.structure.tensors
    prefix = next((prefix for prefix in ("", "model.") if f"{prefix}shared.weight" in tensors), None)
    if prefix is None or config.get(TIE_FLAG) is False or not is_like_transformers(config):
        return
    sides = [side for side in ("encoder", "decoder") if any(name.startswith(f"{prefix}{side}.") for name in tensors)]
    names = {"shared": f"{prefix}shared.weight"} | {side: f"{prefix}{side}.embed_tokens.weight" for side in sides}
    shared = tensors[names["shared"]]
    is_shared = all(tensors.get(name, shared).equals(shared) for name in names.values())
    if sides and is_shared and not is_quantised(config) and not workspace.layout.format.holds_graph:
        forms = {"every-name": set(names.values())} | {key: {name} for key, name in names.items()}
        for target, kept in forms.items():
            if kept != tensors.keys() & set(names.values()):
                stored = {name: shared if name in kept else None for name in names.values()}
                yield storing(workspace, stored, Restatement("tensors"), target)


def _gguf_head(workspace: CaseWorkspace) -> Iterator[Change]:
    tensors = workspace.structure.tensors
    embedding, head = tensors.get("token_embd.weight"), tensors.get("output.weight")
    if not isinstance(workspace.layout.format, Gguf) or embedding is None:
        return
    restatement = Restatement("metadata")
    copied = {"output.weight": embedding}
    if head is None and "output_norm.weight" in tensors:
        yield storing(workspace, copied, restatement, "head-stored")
    elif head is not None and head.shape == embedding.shape:
        control = None if head.equals(embedding) else replacing(workspace, copied)
        yield storing(workspace, {"output.weight": None}, restatement, "head-omitted", control)


FORMS = (
    Fault(
        "tie",
        "a head that equals the embedding is stored in another way",
        _other_ties,
        "PyTorch files, which keep both names, safetensors writers, which keep one, and tools that untie",
    ),
    Fault(
        "gguf-tie",
        "in GGUF, a head that equals the embedding is stored, or left out",
        _gguf_head,
        "llama.cpp's converter, which leaves out a tied head, and tools that store it",
    ),
    Fault(
        "shared-embedding",
        "the embedding of an encoder and a decoder has another of its names, or all of them",
        _shared_embedding,
        "different versions of transformers, for models such as T5 and BART",
    ),
)
