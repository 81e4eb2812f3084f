"""What the name of a file in a checkpoint's folder says about it."""

import re
from enum import IntEnum

from . import ftw
from .sharded import SHARD_NAME

PIPELINE_INDEX = "model_index.json"  # of diffusers
MODULE_LIST = "modules.json"  # of sentence-transformers
MODEL_CONFIG = "config.json"
# The files that libraries read as JSON objects. Any other JSON file may be anything, a log for example.
CONFIGS = {
    MODEL_CONFIG,
    PIPELINE_INDEX,
    "adapter_config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "scheduler_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
}
# These are not parsed, since that can take longer than all the headers of a model.
VOCABULARIES = {"tokenizer.json", "vocab.json", "added_tokens.json"}

_USUAL_STEM = re.compile(r"(diffusion_)?(pytorch_)?model")
_INDEX = re.compile(r".+\.(safetensors|bin|pth?|h5|msgpack)(\.[\w-]+)?\.index(\.[\w-]+)?\.json")
_OTHER_WEIGHTS = re.compile(r".+\.(bin|pth?|ckpt|np[yz]|h5|hdf5|keras|onnx|nemo|msgpack|tflite|sft|ot)")
_JSON_WEIGHTS = re.compile(r"(model|.*weights?)\.json")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_[0-9]+)?\.\w+")
_NO_WEIGHTS = re.compile(
    r"^(readme|licen[cs]e|notice|tokenizer|vocab|merges|spiece|sentencepiece|events\.out\.|thumbs\.db|desktop\.ini)"
    r"|\.(jsonl?|md|txt|log|csv|ya?ml|toml|py|sh|ipynb|jinja|html?|pdf|png|jpe?g|gif|wav|mp[34]|tiktoken|lock|incomplete)$",
    re.IGNORECASE,
)


class Preference(IntEnum):
    """The order in which loaders look for weights in a folder."""

    FTW = 0
    USUAL_SAFETENSORS = 1
    USUAL_SAFETENSORS_INDEX = 2
    USUAL_PYTORCH = 3
    USUAL_PYTORCH_INDEX = 4
    PARSED_FORMAT = 5  # another name, or a variant such as model.fp16.safetensors
    OTHER_FORMAT = 6
    UNKNOWN = 7  # it may hold weights


_USUAL_ENDINGS = {
    "safetensors": Preference.USUAL_SAFETENSORS,
    "safetensors.index.json": Preference.USUAL_SAFETENSORS_INDEX,
    "bin": Preference.USUAL_PYTORCH,
    "bin.index.json": Preference.USUAL_PYTORCH_INDEX,
}


def preference(name: str) -> Preference | None:
    """How likely a loader is to take its weights from a file of this name. None for one that holds no weights."""
    if name == ftw.INDEX_NAME:
        return Preference.FTW
    stem, _, ending = name.partition(".")
    if _USUAL_STEM.fullmatch(stem) and ending in _USUAL_ENDINGS:
        return _USUAL_ENDINGS[ending]
    if is_parsed(name):
        return Preference.PARSED_FORMAT
    if is_index(name):
        return Preference.OTHER_FORMAT
    if _TRAINING_STATE.fullmatch(name):
        return None
    if _OTHER_WEIGHTS.fullmatch(name):
        # A file such as tokenizer.pt may be a vocabulary, or the model that tokenizes speech.
        return Preference.UNKNOWN if _NO_WEIGHTS.search(name) else Preference.OTHER_FORMAT
    return None if _NO_WEIGHTS.search(name) and not _JSON_WEIGHTS.fullmatch(name) else Preference.UNKNOWN


def is_index(name: str) -> bool:
    """Whether it is named as a Hugging Face index is, with a variant or without."""
    return bool(_INDEX.fullmatch(name))


def is_parsed(name: str) -> bool:
    """Whether the name promises a format whose tensors the validator lists."""
    if is_index(name):
        return ".safetensors." in name
    return name.endswith((".safetensors", ".gguf", ".ftw", ftw.INDEX_NAME))


def needs_index(name: str) -> bool:
    """Whether it is a shard that loaders find only through an index."""
    match = SHARD_NAME.fullmatch(name)
    if match and match["suffix"] in (".safetensors", ".bin"):
        return bool(_USUAL_STEM.fullmatch(match["stem"])) and int(match["count"]) > 1
    return name.endswith(".ftw")


def is_usual(name: str) -> bool:
    """Whether transformers or diffusers gives this name to a model's weights or to their index."""
    return preference(name) in _USUAL_ENDINGS.values()


def is_shard_of(name: str, index: str) -> bool:
    """Whether it is named as a shard of this index would be. Libraries put a variant at different places."""
    match = SHARD_NAME.fullmatch(name)
    if not match:
        return False
    return set(f"{match['stem']}{match['suffix']}".split(".")) == set(index.split(".")) - {"index", "json"}
