"""Saves a tiny transformers model with random weights, for ``Checkpoint.from_transformers``. Nothing is downloaded."""

import difflib
import inspect
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import import_extra
from pytest_ckptguard.formats.tiny_sizes import tiny_fields

MAX_PARAMETERS = 20_000_000
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PURPOSE = "Checkpoint.from_transformers"
_WORD_START = "\u2581"


def save_tiny_model(
    folder: Path, model_type: str, overrides: Mapping[str, Any], tokenizer: bool = False, full_state_dict: bool = False
) -> None:
    """Save a tiny model of this type in ``folder``, with ``overrides`` as fields of its config.

    The same call writes the same values, and leaves the global random state as it was.
    """
    torch = import_extra("torch", extra="transformers", purpose=_PURPOSE)
    transformers = import_extra("transformers", extra="transformers", purpose=_PURPOSE)
    if model_type not in transformers.CONFIG_MAPPING:
        hint = _closest(model_type, transformers.CONFIG_MAPPING.keys())
        raise CheckpointError(f"transformers {transformers.__version__} has no model type {model_type!r}{hint}")
    with offline_and_quiet(transformers), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            defaults = transformers.AutoConfig.for_model(model_type)
            config = type(defaults)(**_config_fields(defaults, overrides))
            model = _random_model(torch, _constructor(transformers, config), config)
            _save_model(model, folder, full_state_dict)
            if tokenizer:
                _tiny_tokenizer(transformers, config).save_pretrained(folder)
        except CheckpointError:
            raise
        except Exception as error:  # each model type refuses sizes in its own way
            raise CheckpointError(
                f"transformers cannot build a tiny {model_type} ({type(error).__name__}: {error}). "
                "Pass overrides that fit this model type, or use Checkpoint.synthetic."
            ) from error


def _config_fields(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that make a tiny config of the same class as ``defaults``, nested configs included."""
    values = defaults.to_dict()
    parameters = inspect.signature(type(defaults)).parameters.keys() - {"kwargs"}
    known = {*values, *defaults.attribute_map, *parameters, *_derived_fields(defaults)}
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


def _derived_fields(config: Any) -> dict[str, int | str]:
    """The fields that the config's class works out from others and does not save, but still takes as keywords.

    A class takes such a keyword because published configs have the field, and other loaders read it there.
    """
    fields = {}
    for name, member in vars(type(config)).items():
        if not isinstance(member, property) or name.startswith("_"):
            continue
        try:
            value = getattr(config, name)
            if type(value) not in (int, str):
                continue
            saved = config.to_dict()
            read_back = type(config).from_dict({**config.to_dict(), name: value}).to_dict()
            if read_back == type(config).from_dict(saved).to_dict():
                fields[name] = value
        except Exception:  # the class refuses the keyword, each in its own way
            continue
    return fields


def _constructor(transformers: Any, config: Any) -> Any:
    """What makes a model from the config: the class that ``architectures`` names, else the usual one for its type."""
    if config.architectures:
        return _named_class(transformers, config)
    for task, mapping in (
        ("AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        ("AutoModelForSpeechSeq2Seq", transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
        ("AutoModelForMaskedLM", transformers.MODEL_FOR_MASKED_LM_MAPPING),
        ("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ):
        if type(config) in mapping:
            return getattr(transformers, task).from_config
    return transformers.AutoModel.from_config


def _named_class(transformers: Any, config: Any) -> Any:
    """The model class of the config's ``architectures``, which must take a config of this type."""
    if not isinstance(config.architectures, list | tuple):
        raise CheckpointError(f"architectures must be a list with the name of a class, not {config.architectures!r}")
    name = config.architectures[0]
    named = getattr(transformers, name, None)
    if named is None:
        hint = _closest(name, dir(transformers))
        raise CheckpointError(f"transformers {transformers.__version__} has no architecture {name!r}{hint}")
    if not isinstance(config, getattr(named, "config_class", None) or ()):
        raise CheckpointError(f"{name} is no architecture of the model type {config.model_type!r}")
    return named


def _random_model(torch: Any, constructor: Any, config: Any) -> Any:
    """A model in which every weight is random. One that is too large is refused before it takes any memory."""
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in constructor(config).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise CheckpointError(
            f"this {config.model_type} would not be tiny: it has {sum(sizes.values()):,} parameters and the limit is "
            f"{MAX_PARAMETERS:,}. The largest is {max(sizes, key=sizes.__getitem__)}; pass smaller sizes as overrides."
        )
    model = constructor(config)
    with torch.no_grad():
        # Norms start as ones and biases as zeros, which would hide a loader that skips or swaps them.
        stored_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias")]
        for weight in (*model.parameters(), *stored_biases):
            if weight.is_floating_point():
                weight.add_(torch.randn(weight.shape).to(weight.dtype), alpha=0.05)
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(torch.rand(buffer.shape).to(buffer.dtype), alpha=0.05)
    return model


def _save_model(model: Any, folder: Path, full_state_dict: bool) -> None:
    """Save the weights and the config. Saving undoes transformers' renaming and fusing, as for a published model."""
    state_dict = None
    if full_state_dict:
        # transformers leaves out the tensors that share memory with another, and those on this list.
        state_dict = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model._keys_to_ignore_on_save = None
    model.save_pretrained(folder, state_dict=state_dict)
    file = folder / "config.json"
    file.write_text(json.dumps(_with_derived_fields(json.loads(file.read_bytes()), model.config)), "utf-8")


def _with_derived_fields(saved: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The saved config with the derived fields that it and its nested configs lack."""
    fields = {**saved, **_derived_fields(config)}
    for name in config.sub_configs:
        if isinstance(saved.get(name), dict):
            fields[name] = _with_derived_fields(saved[name], getattr(config, name))
    return fields


def _tiny_tokenizer(transformers: Any, config: Any) -> Any:
    """A BPE tokenizer of lowercase letters that has the model's vocabulary size and special token ids."""
    tokenizers = import_extra("tokenizers", extra="transformers", purpose=_PURPOSE)
    text_config = config.get_text_config()
    size = getattr(text_config, "vocab_size", None)
    if not size:
        raise CheckpointError(f"a {config.model_type} config has no vocab_size, so the model can have no tokenizer")
    vocabulary: dict[int, str] = {}
    special = {}
    for role in ("pad", "bos", "eos"):
        stated = getattr(text_config, f"{role}_token_id", None)
        token_id = stated[0] if stated and isinstance(stated, list) else stated
        if isinstance(token_id, int) and 0 <= token_id < size:
            special[f"{role}_token"] = vocabulary.setdefault(token_id, f"<{role}>")
    free_ids = [token_id for token_id in range(size) if token_id not in vocabulary]
    words = ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    pieces = list(islice(words, max(len(free_ids) - 2, 0)))
    vocabulary.update(zip(free_ids, ["<unk>", _WORD_START, *pieces], strict=False))
    merges = [(piece[:-1], piece[-1]) for piece in pieces if len(piece) > 1]
    ids = {token: token_id for token_id, token in vocabulary.items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(_WORD_START)
    backend.decoder = tokenizers.decoders.Metaspace(_WORD_START)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **special)


@contextmanager
def offline_and_quiet(transformers: Any) -> Iterator[None]:
    """Turn off logging, progress bars and the hub, from which a few model types would fetch a backbone or a kernel."""
    from unittest import mock  # slow to import, and every worker imports this module

    muted, had_progress_bar = logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()
    logging.disable(max(muted, logging.ERROR))
    transformers.logging.disable_progress_bar()
    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield
    finally:
        logging.disable(muted)
        if had_progress_bar:
            transformers.logging.enable_progress_bar()


def _closest(name: str, known: Iterable[str]) -> str:
    """The end of an error message that suggests the known name most like ``name``, or an empty string."""
    matches = difflib.get_close_matches(str(name), sorted(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
