"""Writes a causal language model with its head tied or not, and stored or not."""

from dataclasses import dataclass

from pytest_ckptguard.checkpoints.builders.transformers_source import source_of
from pytest_ckptguard.checkpoints.faults.config import text_config
from pytest_ckptguard.checkpoints.model.tensor_names import LANGUAGE_EMBEDDING
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.tensor import Tensor

TIE_FLAG = "tie_word_embeddings"
_CAUSAL = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class TiedHead:
    """A model in the naming of transformers, whose config, or its default, says whether its head is its embedding."""

    workspace: CaseWorkspace
    embedding_name: str
    head_name: str
    is_tied: bool
    why_unsure: str = ""  # set where only a default could say that it is tied, and that is not known

    @classmethod
    def of(cls, workspace: CaseWorkspace) -> "TiedHead | None":
        """None unless the flag means nothing but the tie, and the tensors agree with it."""
        config, tensors = workspace.structure.config, workspace.structure.tensors
        found = [match for match in map(LANGUAGE_EMBEDDING.fullmatch, tensors) if match]
        if len(found) != 1 or workspace.layout.format.holds_graph:
            return None
        name, head_name = found[0][0], f"{found[0][1]}lm_head.weight"
        flags = [scope[TIE_FLAG] for scope in (config, text_config(config) or {}) if TIE_FLAG in scope]
        why_unsure = ""
        if flags:
            is_tied = flags[0]
        elif config and head_name in tensors:
            is_tied = False
        elif isinstance(config.get("model_type"), str):  # transformers 4 usually left it out of a tied model's config
            is_tied = True
            why_unsure = "" if _default_tie(config) else source_of(config["model_type"]).why_unsure
        else:
            return None
        classes = config.get("architectures")
        if isinstance(classes, list) and classes:
            is_multimodal = "language_model." in name and str(classes[0]).endswith("ForConditionalGeneration")
            is_causal = is_multimodal or str(classes[0]).endswith(_CAUSAL)
        else:
            is_causal = name == "model.embed_tokens.weight"
        if not is_causal or not isinstance(is_tied, bool) or any(flag is not is_tied for flag in flags):
            return None
        embedding, head = tensors[name], tensors.get(head_name)
        # A quantised head or embedding has scales, which would have to follow it.
        modules = (name.removesuffix("weight"), head_name.removesuffix("weight"))
        has_more = any(other.startswith(modules) and other not in (name, head_name) for other in tensors)
        agrees = is_tied if head is None else head.shape == embedding.shape and head.equals(embedding) == is_tied
        if not agrees or not embedding.is_float or has_more:
            return None
        return cls(workspace, name, head_name, is_tied, why_unsure)

    @property
    def embedding(self) -> Tensor:
        return self.workspace.structure.tensors[self.embedding_name]

    def writer(self, is_tied: bool, head: Tensor | None, with_embedding: bool = True) -> Writer:
        """Write the model with this value of the flag, and with ``head`` stored unless it is None."""

        def changes() -> Changes:
            tensors = dict(self.workspace.structure.tensors)
            if head is None:
                tensors.pop(self.head_name, None)
            else:
                tensors[self.head_name] = head
            if not with_embedding:
                del tensors[self.embedding_name]
            config = self.workspace.structure.config
            text = text_config(config)
            if is_tied != self.is_tied:
                inner = {"text_config": {**text, TIE_FLAG: is_tied}} if text else {}
                stays_unstated = TIE_FLAG not in config and not inner and is_tied and _default_tie(config)
                config = config if stays_unstated else {**config, **inner, TIE_FLAG: is_tied}
            elif not is_tied and not text:  # with a copy for its head, only the flag unties it
                config = {**config, TIE_FLAG: False}
            return self.workspace.layout.with_config(config, tensors)

        return self.workspace.writer(changes)


def _default_tie(config: Config) -> bool | None:
    return source_of(config.get("model_type")).defaults.get(TIE_FLAG)
