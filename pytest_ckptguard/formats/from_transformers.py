"""A tiny valid checkpoint of a transformers model type, built with no download."""

import difflib
import inspect
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import import_extra
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.tiny_sizes import tiny_fields

MAX_PARAMETERS = 20_000_000
_PURPOSE = "Checkpoint.from_transformers"


def build(model_type: str, **overrides: Any) -> Checkpoint:
    """The same call gives the same checkpoint, and leaves the global random state as it was."""
    torch = import_extra("torch", extra="transformers", purpose=_PURPOSE)
    transformers = import_extra("transformers", extra="transformers", purpose=_PURPOSE)
    if model_type not in transformers.CONFIG_MAPPING:
        hint = _closest(model_type, transformers.CONFIG_MAPPING.keys())
        raise CheckpointError(f"transformers {transformers.__version__} has no model type {model_type!r}{hint}")
    with _offline_and_quiet(transformers), torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(0)
        try:
            defaults = transformers.AutoConfig.for_model(model_type)
            config = type(defaults)(**_config_fields(defaults, overrides))
            model = _random_model(torch, _auto_class(transformers, config), config)
            # Saving undoes transformers' renaming and fusing, so the tensors are those of a published checkpoint.
            model.save_pretrained(folder)
        except CheckpointError:
            raise
        except Exception as error:  # each model type refuses sizes in its own way
            raise CheckpointError(
                f"transformers cannot build a tiny {model_type} ({type(error).__name__}: {error}). "
                "Pass overrides that fit this model type, or use Checkpoint.synthetic."
            ) from error
        saved = Checkpoint.read(Path(folder))
        return Checkpoint(config=saved.config, tensors={name: array.copy() for name, array in saved.tensors.items()})


def _config_fields(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = defaults.to_dict()
    known = {*values, *defaults.attribute_map, *inspect.signature(type(defaults)).parameters} - {"kwargs"}
    for name in sorted(overrides.keys() - known):
        raise CheckpointError(f"a {defaults.model_type} config has no field {name!r}{_closest(name, known)}")
    given = {defaults.attribute_map.get(name, name): value for name, value in overrides.items()}
    fields = tiny_fields(values, given)
    for name in defaults.sub_configs:
        part, part_overrides = getattr(defaults, name, None), given.get(name, {})
        if part is not None and isinstance(part_overrides, Mapping):
            kind = {"model_type": part.model_type} if part.model_type else {}
            fields[name] = kind | _config_fields(part, part_overrides)
    return fields


def _auto_class(transformers: Any, config: Any) -> Any:
    """The head that checkpoints of this type are usually published with."""
    for task, mapping in (
        ("AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        ("AutoModelForSpeechSeq2Seq", transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
        ("AutoModelForMaskedLM", transformers.MODEL_FOR_MASKED_LM_MAPPING),
        ("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ):
        if type(config) in mapping:
            return getattr(transformers, task)
    return transformers.AutoModel


def _random_model(torch: Any, auto_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in auto_class.from_config(config).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise CheckpointError(
            f"this {config.model_type} would not be tiny: it has {sum(sizes.values()):,} parameters and the limit is "
            f"{MAX_PARAMETERS:,}. The largest is {max(sizes, key=sizes.__getitem__)}; pass smaller sizes as overrides."
        )
    model = auto_class.from_config(config)
    with torch.no_grad():
        # Norms start as ones and biases as zeros, which would hide a loader that skips or swaps them.
        stored_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
        for weight in (*model.parameters(), *stored_biases):
            if weight.is_floating_point():
                weight.add_(torch.randn(weight.shape).to(weight.dtype), alpha=0.05)
    return model


@contextmanager
def _offline_and_quiet(transformers: Any) -> Iterator[None]:
    """A few model types fetch a backbone or a kernel from the hub unless they are told not to."""
    muted, had_progress_bar = logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()
    logging.disable(max(muted, logging.WARNING))
    transformers.logging.disable_progress_bar()
    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield
    finally:
        logging.disable(muted)
        if had_progress_bar:
            transformers.logging.enable_progress_bar()


def _closest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(str(name), sorted(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
