"""Choose the files, other than weights, whose content a snapshot records."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.validator import CheckpointInfo, configs, names

# The configs that model libraries read, beyond those that the validator parses.
_OTHER_CONFIGS = {
    names.MODULE_LIST,
    "feature_extractor_config.json",  # transformers
    "video_preprocessor_config.json",
    "modular_model_index.json",  # diffusers
    "router_config.json",  # sentence-transformers
    "open_clip_config.json",
    "quant_config.json",  # AutoAWQ
    "config.yaml",  # pyannote and ESPnet
    "hparams.yaml",  # Lightning
    "hyperparams.yaml",  # SpeechBrain
    "model_config.yaml",  # NeMo and LitGPT
}
_TOKENIZER = re.compile(r"tokenizer|vocab|merges|special_tokens_map|added_tokens|spiece|sentencepiece|tekken")


def is_tokenizer(name: str) -> bool:
    """Tell whether the file is a part of a tokenizer."""
    return bool(_TOKENIZER.match(posixpath.basename(name)))


def is_known_config(name: str) -> bool:
    """Tell whether model libraries read a file of this name. A tokenizer's config is no use without its vocabulary."""
    base = posixpath.basename(name)
    return (base in names.CONFIGS or base in _OTHER_CONFIGS) and not is_tokenizer(base)


def is_in_a_log(name: str) -> bool:
    """Tell whether the file lies in a folder of a training run's logs, such as wandb/."""
    return any(map(names.RUN_FOLDER.fullmatch, name.split("/")[:-1]))


def is_binary(name: str) -> bool:
    """Tell whether the name is that of weights, which no glob makes a text file."""
    is_weights = names.preference(posixpath.basename(name)) not in (None, names.Preference.UNKNOWN)
    return is_weights and not name.endswith(".json")


def is_included(name: str, globs: Iterable[str]) -> bool:
    """Match from the top of the model, as a shell does: only ``**`` enters folders. A folder stands for its files."""
    return any(_compiled(glob).match_file(name) for glob in globs)


@cache
def _compiled(glob: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(["/" + posixpath.normpath(glob.replace(os.sep, "/"))])
    except (ValueError, re.error):
        raise SettingsError(f"--include {glob} is not a valid glob") from None


def require_matches(globs: Sequence[str], files: Sequence[str]) -> None:
    """Raise SettingsError for a glob that matches none of the files."""
    for glob in globs:
        if not any(is_included(name, [glob]) for name in files):
            raise SettingsError(
                f"--include {glob} matches no file of the model. Give a path inside the model, in quotes; "
                "a hidden file is never recorded"
            )


def model_folders(root: Path, info: CheckpointInfo, weights: Iterable[str]) -> set[str]:
    """Return the folders in which a library looks for configs. Any other, such as wandb/, is some other program's."""
    folders = {"", *map(posixpath.dirname, weights)}
    for name, config in info.configs.items():
        if posixpath.basename(name) == names.PIPELINE_INDEX and not is_in_a_log(name):
            folders.update(posixpath.join(posixpath.dirname(name), key) for key in configs.component_classes(config))
    folders |= {parent.as_posix() for folder in folders for parent in Path(folder).parents[:-1]}
    for folder in list(folders):
        listing = posixpath.join(folder, names.MODULE_LIST)
        if (root / listing).is_file():
            folders.update(configs.module_folders(root, listing, strict=False))
    return folders


def visible_files(root: Path, folders: Iterable[str]) -> Iterator[str]:
    """Give every file below ``root`` that is not hidden. Of linked folders, only ``folders`` are entered."""
    linked = (root / folder for folder in folders if (root / folder).is_symlink())
    for top in {root, *linked}:
        for place, subfolders, files in os.walk(top):
            subfolders[:] = [name for name in subfolders if not names.is_ignored(name)]
            paths = (Path(place, name) for name in files if not names.is_ignored(name))
            yield from (path.relative_to(root).as_posix() for path in paths if path.is_file())


def folded(files: Iterable[str], folders: set[str]) -> list[str]:
    """Return the names, with one entry such as "wandb/" for all that lies in a folder outside ``folders``."""
    entries = set()
    for name in files:
        other = [parent.as_posix() for parent in Path(name).parents[:-1] if parent.as_posix() not in folders]
        entries.add(f"{other[-1]}/" if other else name)
    return sorted(entries)
