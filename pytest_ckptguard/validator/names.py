"""What the name of a file in a checkpoint's folder says about it. This is the package's one table of such names."""

import posixpath
import re
from enum import IntEnum

from . import ftw

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"  # of PEFT
PIPELINE_INDEX = "model_index.json"  # of diffusers
MODULE_LIST = "modules.json"  # of sentence-transformers
SCHEDULER_CONFIG = "scheduler_config.json"  # of diffusers
DIFFUSERS_STEM = "diffusion_pytorch_model"
DCP_METADATA = ".metadata"  # of torch.distributed.checkpoint
# The configs from which a loader builds a model.
MODEL_CONFIGS = (MODEL_CONFIG, ADAPTER_CONFIG, "params.json")
# The files that libraries read as JSON objects. Any other JSON file may be anything, a log for example.
CONFIGS = {
    *MODEL_CONFIGS,
    PIPELINE_INDEX,
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantization_config.json",
    "quantize_config.json",
    SCHEDULER_CONFIG,
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
}
# These are not parsed, since that can take longer than all the headers of a model.
VOCABULARIES = {"tokenizer.json", "vocab.json", "added_tokens.json"}
# Folders that tools leave anywhere. The others, such as .git and .cache, are hidden.
TOOL_FOLDERS = {"__pycache__", "__MACOSX", "@eaDir", "lost+found"}
# Folders of a training run that hold no model: its logs, and a step that is still being saved.
RUN_FOLDER = re.compile(r"(.*[-_])?(logs?|wandb|tensorboard)|tmp[-_].*|.*[-_.]tmp")
# Folders in which publishers keep the same model in another format.
_EXPORT_FOLDERS = {"onnx", "openvino", "original", "gguf", "coreml"}
# What `model_key` gives for the names that libraries give to a whole model, and to an adapter.
MODEL, ADAPTER = "model", "adapter"

SHARD_NAME = re.compile(
    r"(?P<stem>.*)[-_](?P<number>[0-9]{1,9})[-_]of[-_](?P<count>[0-9]{1,9})(?P<suffix>\.[^/]*)", re.DOTALL
)
# Meta's and the first MLX converters' parts count from 0, and do not say how many they are.
NUMBERED_NAME = re.compile(r"(?P<stem>(.*/)?(weights|consolidated))\.(?P<number>[0-9]{2})(?P<suffix>\.\w+)", re.DOTALL)
_SUFFIXES = "safetensors|gguf|bin|pth?|ckpt|np[yz]|h5|hdf5|keras|onnx|nemo|msgpack|tflite|sft|ot"
# A file that was cut into pieces to fit a host's limit, and what a download tool keeps until it has finished.
PIECE_NAME = re.compile(
    rf"(?P<whole>.+\.({_SUFFIXES}))([-._](part[0-9]+of[0-9]+|(part|split)[-_.]?([a-z]{{1,2}}|[0-9]+))|\.00[0-9])"
)
UNFINISHED_NAME = re.compile(
    r"(?P<whole>.+)\.(aria2|part|partial|incomplete|crdownload|download|downloading|filepart|!qB|te?mp|dvc)"
)

_USUAL_STEM = re.compile(r"(diffusion_)?(pytorch_)?model")
_MODEL_STEM = re.compile(r"((diffusion_)?pytorch_|tf_|(diffusion_)?flax_|rust_|ggml-)?model|consolidated|weights")
_INDEX = re.compile(r".+\.(safetensors|bin|pth?|h5|msgpack)(\.[\w-]+)?\.index(\.[\w-]+)?\.json")
_WEIGHTS = re.compile(rf".+\.({_SUFFIXES})")
_ONNX_DATA = re.compile(r"(.+\.onnx)[._]data(_[0-9]+)?", re.DOTALL)
_JSON_WEIGHTS = re.compile(r"(model|.*weights?)\.json")
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states)(_[0-9]+)?\.\w+|.*_optim_states\.pt"
)
_NO_WEIGHTS = re.compile(
    r"^(readme|licen[cs]e|notice|tokenizer|vocab|merges|spiece|sentencepiece|events\.out\.|thumbs\.db|desktop\.ini)"
    r"|\.(jsonl?|md|txt|log|[ct]sv|ya?ml|toml|py[c]?|sh|ipynb|jinja|html?|pdf|docx|tiktoken|lock|imatrix|parquet|arrow"
    r"|png|jpe?g|gif|svg|webp|avif|bmp|tiff?|ico|wav|flac|ogg|opus|m4a|mp[34]|mov|webm|mkv|avi|[ot]tf|whl)$",
    re.IGNORECASE,
)
_SIDE_WEIGHTS = re.compile(
    r"(^|[-_.])(mmproj|mm_projector|non_lora_trainables|(value|v|lm|reward)[-_]?head)[-_.]"
    r"|^(model[-_.])?(mtp|imatrix|ggml-vocab)[-_.]|\.imatrix\.gguf$",
    re.IGNORECASE,
)
# Words that tell the copies of one model apart: a precision, a quantisation or a kind of export.
_VARIANT = re.compile(
    r"(^|[-_.])((ud-)?[it]?q[0-9]([_.](0|1|k[a-z]{0,2}|s|m|l|xs|xxs|xl|nl|r?[48]))*(f16)?|imat(rix)?"
    r"|b?fp?[0-9]+(_e[0-9]m[0-9]\w*)?|q?u?int[0-9]+|(mx|nv)fp4(_moe)?|bnb4|[0-9]+-?bit|i1|o[1-4]|avx[0-9]+(_vnni)?"
    r"|arm64|quantized|merged|with_past|pruned|(non[-_]?)?ema(only)?)(?=[-_.]|$)"
)


class Preference(IntEnum):
    """The order in which loaders look for weights in a folder."""

    FTW = 0
    USUAL_SAFETENSORS = 1
    USUAL_SAFETENSORS_INDEX = 2
    USUAL_PYTORCH = 3
    USUAL_PYTORCH_INDEX = 4
    PARSED_FORMAT = 5  # another name, a variant such as model.fp16.safetensors, or shards that no index lists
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
    if _TRAINING_STATE.fullmatch(name) or UNFINISHED_NAME.fullmatch(name) or PIECE_NAME.fullmatch(name):
        return None
    if is_parsed(name):
        return Preference.PARSED_FORMAT
    if is_index(name) or name == DCP_METADATA:
        return Preference.OTHER_FORMAT
    if _WEIGHTS.fullmatch(name):
        # A file such as tokenizer.pt may be a vocabulary, or the model that tokenizes speech.
        return Preference.UNKNOWN if _NO_WEIGHTS.search(name) else Preference.OTHER_FORMAT
    return None if _NO_WEIGHTS.search(name) and not is_json_weights(name) else Preference.UNKNOWN


def rank(name: str) -> Preference:
    """As ``preference``, for a file that was read as weights whatever its name."""
    found = preference(name)
    return Preference.UNKNOWN if found is None else found


def header_of(name: str) -> str | None:
    """The file that describes this file of bare data, and without which no loader can read it."""
    if name.endswith((".ftw", ".distcp")):
        return posixpath.join(posixpath.dirname(name), ftw.INDEX_NAME if name.endswith(".ftw") else DCP_METADATA)
    match = _ONNX_DATA.fullmatch(name)
    return match[1] if match else None


def is_globbed(name: str) -> bool:
    """Whether mlx-lm takes the file, as it takes all such files without an index."""
    return name.startswith("model") and name.endswith(".safetensors")


def holds_weights(name: str) -> bool:
    """Whether the name is that of weights or of their index, in any format that is known."""
    return preference(name) not in (None, Preference.UNKNOWN)


def is_ignored(name: str) -> bool:
    """Whether a file or folder is no part of a checkpoint, as .git and the ._model.safetensors of macOS are not."""
    return (name.startswith(".") and name != DCP_METADATA) or name in TOOL_FOLDERS


def is_side_weights(name: str) -> bool:
    """Whether it is named as tensors that go with a model and are none, such as a value head."""
    return bool(_SIDE_WEIGHTS.search(name))


def is_json_weights(name: str) -> bool:
    """Whether it is named as the JSON files are in which Keras and TensorFlow.js list their weights."""
    return bool(_JSON_WEIGHTS.fullmatch(name))


def is_index(name: str) -> bool:
    """Whether it is named as a Hugging Face index is, with a variant or without."""
    return bool(_INDEX.fullmatch(name))


def is_parsed(name: str) -> bool:
    """Whether the name promises safetensors, GGUF or FTW, whose tensors are listed at the start of a file."""
    if is_index(name):
        return ".safetensors." in name
    return name.endswith((".safetensors", ".gguf", ".ftw", ftw.INDEX_NAME))


def is_usual(name: str) -> bool:
    """Whether transformers or diffusers gives this name to a model's weights or to their index."""
    return preference(name) in _USUAL_ENDINGS.values()


def needs_config(name: str) -> bool:
    """Whether the loaders that look for weights of this name build the model from config.json."""
    stem = without_number(name).partition(".")[0]
    is_read = is_index(name) or name.endswith((".safetensors", ".bin"))
    return name == ftw.INDEX_NAME or (is_read and bool(_USUAL_STEM.fullmatch(stem)))


def without_number(name: str) -> str:
    """The name that the parts of a series share: model.safetensors for model-00001-of-00002.safetensors."""
    match = SHARD_NAME.fullmatch(name) or NUMBERED_NAME.fullmatch(name)
    return match["stem"] + match["suffix"] if match else name


def without_variant(name: str) -> str:
    """The name in lower case, less words such as fp16 and Q4_K_M."""
    return _VARIANT.sub("", name.lower())


def holds_copy(folder: str) -> bool:
    """Whether a subfolder is named for another format or precision of the model, as onnx and Q8_0 are."""
    return folder.lower() in _EXPORT_FOLDERS or not without_variant(folder)


def model_key(name: str) -> str:
    """What the files of one model have in common, whatever their format, precision and split."""
    if name in (ftw.INDEX_NAME, DCP_METADATA):
        return MODEL
    stem = without_number(name)
    stem = stem.rpartition(".index")[0] if is_index(name) else stem
    stem = without_variant(stem.rpartition(".")[0])
    first = stem.partition(".")[0]  # transformers takes any word after the dot for a variant
    if first in ("adapter_model", "adapters"):
        return ADAPTER
    return MODEL if _MODEL_STEM.fullmatch(first) else stem.replace("pytorch_model", "model")
