"""Writes a causal language model with its head tied or not, and stored or not."""

from dataclasses import dataclass

from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model.transformers_source import config_defaults
from pytest_ckptguard.workspace import CaseWorkspace, Writer

HEAD = "lm_head.weight"
TIE_FLAG = "tie_word_embeddings"
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight", "embed_tokens.weight")
_CAUSAL = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class TiedHead:
    """A model in the naming of transformers, whose config, or its default, says whether its head is its embedding."""

    workspace: CaseWorkspace
    embedding_name: str
    is_tied: bool

    @classmethod
    def of(cls, workspace: CaseWorkspace) -> "TiedHead | None":
        """None unless the flag means nothing but the tie, and the tensors agree with it."""
        config, tensors = workspace.structure.config, workspace.structure.tensors
        name = next((name for name in _EMBEDDINGS if name in tensors), None)
        if TIE_FLAG in config:
            is_tied = config[TIE_FLAG]
        else:  # transformers 4 usually left it out of a tied model's config
            is_tied = False if config and HEAD in tensors else _default_tie(config)
        if name is None or not isinstance(is_tied, bool) or workspace.layout.format.holds_graph:
            return None
        classes = config.get("architectures")
        is_causal = (
            str(classes[0]).endswith(_CAUSAL) if isinstance(classes, list) and classes else name == _EMBEDDINGS[0]
        )
        embedding, head = tensors[name], tensors.get(HEAD)
        # A quantised head or embedding has scales, which would have to follow it.
        modules = (name.removesuffix("weight"), HEAD.removesuffix("weight"))
        has_more = any(other.startswith(modules) and other not in (name, HEAD) for other in tensors)
        if not is_causal or has_more or not embedding.is_float:
            return None
        if head is None:
            return cls(workspace, name, is_tied) if is_tied else None
        agrees = head.shape == embedding.shape and head.equals(embedding) == is_tied
        return cls(workspace, name, is_tied) if agrees else None

    @property
    def embedding(self) -> Tensor:
        return self.workspace.structure.tensors[self.embedding_name]

    def writer(self, is_tied: bool, head: Tensor | None, with_embedding: bool = True) -> Writer:
        """Write the model with this value of the flag, and with ``head`` stored unless it is None."""

        def changes() -> Changes:
            tensors = dict(self.workspace.structure.tensors)
            if head is None:
                tensors.pop(HEAD, None)
            else:
                tensors[HEAD] = head
            if not with_embedding:
                del tensors[self.embedding_name]
            config = self.workspace.structure.config
            stays_unstated = TIE_FLAG not in config and is_tied and _default_tie(config)
            return self.workspace.layout.with_config(
                config if stays_unstated else {**config, TIE_FLAG: is_tied}, tensors
            )

        return self.workspace.writer(changes)


def _default_tie(config: Config) -> bool | None:
    return (config_defaults(str(config.get("model_type"))) or {}).get(TIE_FLAG)
