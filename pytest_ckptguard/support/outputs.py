"""Decide where a command may write: never over the user's files, and never into a checkpoint."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.validator import ftw
from pytest_ckptguard.validator.names import holds_weights, is_index

# A file of weights with one of these beside it is a part of a model's folder.
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "params.json")


def check_output_file(
    file: Path, kind: str, is_own: Callable[[bytes], bool], inputs: Iterable[Path] = (), flag: str = ""
) -> None:
    """Raise SettingsError unless ``file`` is new, empty or an earlier output, and lies outside ``inputs``.

    ``is_own`` recognises the content of an earlier output, and ``kind`` names one, as in "a report". ``inputs`` are
    the checkpoints and other files that the command reads. ``flag`` begins the message.
    """
    check_place(file, inputs, flag)
    if not os.path.exists(file):
        return
    if not os.path.isfile(file):
        raise _error(flag, file, f"exists and is not {kind}; choose another name")
    try:
        content = file.read_bytes()
    except OSError as error:
        raise _error(flag, file, f"exists and cannot be read ({error.strerror}); choose another name") from None
    if content.strip() and not is_own(content):
        raise _error(flag, file, f"exists and is not {kind}; choose another name")


def check_output_folder(folder: Path, inputs: Iterable[Path] = (), flag: str = "") -> None:
    """Raise SettingsError unless ``folder`` is a folder or can become one, and lies outside ``inputs``."""
    check_place(folder, inputs, flag)
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise _error(flag, folder, "is not a folder")


def check_place(output: Path, inputs: Iterable[Path], flag: str = "") -> None:
    """Raise SettingsError if ``output`` would lie in one of ``inputs``, or in any checkpoint."""
    target = Path(os.path.realpath(output))
    # Both where the output leads and where it lies, since it may itself be a link out of a checkpoint.
    places = {target, Path(os.path.realpath(output.parent), output.name)} if output.name != ".." else {target}
    around = {each for place in places for each in (place, *place.parents)}
    identities = set(map(_identity, around))
    for path in inputs:
        if any(_identity(member) in identities for member in _members(path)):
            raise _error(flag, output, f"would be written over or into {path}, which the run reads")
    for folder in target.parents:  # a fixture's checkpoint, say, which is not among the inputs
        if not Path.cwd().is_relative_to(folder) and _holds_model(folder):
            raise _error(flag, output, f"would be written into the checkpoint {folder}")
    nearest = next((parent for parent in target.parents if os.path.lexists(parent)), None)
    if nearest and not os.path.isdir(nearest):
        raise _error(flag, output, f"cannot be written, as {nearest} is not a folder")


def _holds_model(folder: Path) -> bool:
    has_config = any(os.path.isfile(folder / name) for name in _MODEL_CONFIGS)
    return has_config and any(holds_weights(file.name) for file in folder.glob("*"))


def _members(path: Path) -> Iterator[Path]:
    """Give the files and folders that make up an input, also those to which its links lead."""
    yield path
    if os.path.isfile(path):
        is_weights = path.suffix != ".json" or is_index(path.name) or path.name == ftw.INDEX_NAME
        is_in_a_model = is_weights and any(os.path.isfile(path.with_name(name)) for name in _MODEL_CONFIGS)
        if not is_in_a_model or Path.cwd().is_relative_to(os.path.realpath(path.parent)):
            return  # the folder in which the user works is theirs to write to
        path = path.parent
        yield path
    seen = set(map(_identity, Path(os.path.realpath(path)).parents))
    for folder, folders, files in os.walk(path, followlinks=True):
        seen.add(_identity(Path(folder)))  # a link that leads back, or up, is no part of the checkpoint
        folders[:] = [name for name in folders if _identity(Path(folder, name)) not in seen]
        yield from (Path(folder, name) for name in (*folders, *files))


def _identity(path: Path) -> object:
    """Return a value that is the same for every name of a file: through links, and in any case of letters."""
    try:
        status = os.stat(path)
    except OSError:
        status = None
    return (status.st_dev, status.st_ino) if status and status.st_ino else os.path.normcase(os.path.realpath(path))


def _error(flag: str, output: Path, problem: str) -> SettingsError:
    return SettingsError(f"{flag}: {output} {problem}" if flag else f"{output} {problem}")
