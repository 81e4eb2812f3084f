"""The base class of formats, and the rules through which a format adds its own cases to the catalogue."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.json_text import Json, text_length
from pytest_ckptguard.formats.tensor import Tensor

__all__ = [
    "NOT_A_FILE",
    "NOT_FOUND",
    "Config",
    "Edit",
    "Extent",
    "Format",
    "Rule",
    "Unparsed",
    "cannot_hold",
    "import_extra",
]

Config = dict[str, Any]
ENTRY_POINT_GROUP = "ckptguard.formats"
HEAD_SIZE = 4096
LARGE_FILE = 8 << 20  # from this size on, writing a whole file costs more than all else in a case
HEADER_ROOM = 1024  # by how much the header of a large file may grow before its data must move
NOT_FOUND = (FileNotFoundError,)
# Windows refuses to open a folder with PermissionError, and a loader that asks `is_file()` finds no file.
NOT_A_FILE = (IsADirectoryError, PermissionError, FileNotFoundError)


class Edit(NamedTuple):
    """One way to apply a rule to one checkpoint. Making it is cheap: the work is in ``build``."""

    build: Callable[[Path], Changes]  # gets the folder in which the case's files will be; may raise CannotBuild
    target: str = ""  # the end of the case's id; it must differ between the edits of one rule
    detail: str = ""  # the wrong and the right value, in words
    names: tuple[str, ...] = ()  # a refusal that has one of these, or the name of a file of the format, is not vague
    values: tuple[str, ...] = ()  # nor is one that shows one of these wrong values
    os_errors: tuple[type[OSError], ...] = ()  # these count as a refusal too
    # Set where the fault is that these tensors are lost. Of a rule's edits, only the first that loses a tensor
    # which the model needs becomes a case.
    loses: tuple[str, ...] = ()


class Rule(NamedTuple):
    """A fault or a valid variant: a row of the catalogue. A rule that does not apply gives no edit."""

    name: str
    summary: str
    edits: Callable[[Any], Iterable[Edit]]  # gets the instance of the format that lists the rule
    published_by: str = ""  # of a valid form: who writes or publishes checkpoints in it

    def by(self, published_by: str) -> "Rule":
        """Return the same rule, with those who publish its form."""
        return self._replace(published_by=published_by)


class Extent(NamedTuple):
    """Where a file can be cut."""

    header_end: int  # 0 for a file of bare data, which gets no fault that only a checksum could find
    data_end: int  # what follows is padding, and a file that lacks it may be valid


class Unparsed(CheckpointError):
    """A checkpoint that may well be valid cannot be read here, so it gets only the cases that need no parsing.

    ``why`` is a clause for the user. ``files`` names all files of a checkpoint that has several, the main one first.
    """

    def __init__(self, why: str, files: Sequence[str] = ()) -> None:
        super().__init__(why)
        self.files = files


class Format(ABC):
    """Reads and writes one file format. An instance is one valid checkpoint, read from disk and never changed.

    The constructor gets a file that ``recognises`` took. It fills the attributes below without reading tensor
    data where it can, and raises CheckpointError with the cause if the checkpoint is malformed, or Unparsed
    if it cannot tell.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # only to tell the user that a file so named is malformed
    is_index: ClassVar[bool] = False  # its file lists other files, so in a folder it is looked for first
    takes_links: ClassVar[bool] = True  # False where its readers refuse a file that is a symbolic link
    holds_graph: ClassVar[bool] = False  # it defines the computation too, so no tensor can be renamed or cast
    why_unparsed: str = ""  # set where the file may be valid but cannot be read here; a clause for the user
    shardable: bool = False  # a Hugging Face index may list this file
    # By group: "header", "index" and "valid". A valid variant adds no tensor, and whatever key or file it adds
    # has "ckptguard" in its name.
    rules: ClassVar[Mapping[str, Sequence[Rule]]] = {}

    def __init__(self, file: Path) -> None:
        self.file = file
        self.folder = file.parent
        self.tensors: dict[str, Tensor] = {}
        self.config: Config | None = None  # only where the format holds it; config.json is not its concern
        self.files: dict[str, Extent] = {}  # every file of the format, by name within ``folder``, ``file`` first
        self.unread: list[str] = []  # what the file holds beside ``tensors`` and no case damages, such as sparse ones
        self.shared: list[list[str]] = []  # the names of each tensor that is stored once and has several
        # Where one file holds several sets of tensors: the keys of each kind, and the one that ``tensors`` is.
        self.state_dicts: list[str] = []
        self.optimizers: list[str] = []
        self.key: str | None = None

    @classmethod
    @abstractmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        """Judge by content; ``head`` is the first HEAD_SIZE bytes. It is asked about every file: import no extra."""

    @abstractmethod
    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        """The files of a well-formed container with these contents, however wrong they are for the model.

        A file may be left out if all that it holds is unchanged (``tensors[name] is self.tensors[name]``).
        ``config`` is None where ``self.config`` is. Raises CheckpointError for what the format cannot hold.
        """

    @property
    def why_partly_checked(self) -> str:
        """A sentence for the user on what ``unread`` names, or an empty one."""
        if not self.unread:
            return ""
        more = f" and {len(self.unread) - 1:,} more" if len(self.unread) > 1 else ""
        return f"{self.file.name} holds {self.unread[0]}{more}, which no case damages: only plain tensors are read"

    def can_store(self, name: str, tensor: Tensor) -> bool:
        """False leaves out a tensor case that would break the container too, such as a rank past a limit."""
        return True

    def keep_offsets(self) -> None:  # noqa: B027  (optional)
        """From now on, leave the unchanged data of large files at the same offsets from case to case, if possible.

        Only the bytes that differ between two cases are written. So a format may pad its header to a fixed size, and
        store reshaped tensors last, where that leaves the file valid.
        """

    def stable_order(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """``tensors`` in an order in which little data moves between cases that reshape or remove one of them."""
        same = {name: new for name, new in tensors.items() if new.shape == self.tensors.get(name, new).shape}
        if len(same) == len(self.tensors):
            return dict(tensors)
        # Only what follows a changed tensor moves, so the largest come first. The widest type keeps all aligned.
        order = sorted(same, key=lambda name: (-same[name].dtype.itemsize, -same[name].nbytes))
        return {name: tensors[name] for name in (*order, *tensors)}

    def graph_allows(self, name: str, tensor: Tensor) -> bool:
        """True leaves out a tensor case that the file's own graph does not contradict, such as a broadcast bias."""
        return False

    def at_key(self, key: str) -> "Format":
        """A view of the same files whose tensors are those of one of ``state_dicts`` or ``optimizers``."""
        raise KeyError(key)

    def edits(self, group: str) -> Iterator[tuple[Rule, Edit]]:
        """Every way in which a rule of this group applies to this checkpoint."""
        for rule in self.rules.get(group, ()):
            for edit in rule.edits(self):
                yield rule, edit


class Indexed(Format):
    """A format whose main file is a JSON index that lists shard files."""

    is_index = True

    def __init__(self, file: Path, index: Json) -> None:
        super().__init__(file)
        self.index = index
        length = text_length(file.read_bytes())
        self.files = {file.name: Extent(length, length)}

    @abstractmethod
    def sample_shard(self) -> str | None:
        """The shard that stands for all in a fault. It holds data."""


@cache
def added_formats() -> tuple[type[Format], ...]:
    """The formats that other packages name in their entry points."""
    added = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        origin = f"the entry point {entry.name} = {entry.value} in {ENTRY_POINT_GROUP}"
        try:
            loaded = entry.load()
        except Exception as error:
            raise CheckpointError(f"{origin} cannot be loaded: {error!r}; mend or uninstall its package") from error
        if not (isinstance(loaded, type) and issubclass(loaded, Format)):
            raise CheckpointError(f"{origin} must name a subclass of {Format.__module__}.Format")
        added.append(loaded)
    return tuple(added)


def read_head(file: Path) -> bytes:
    """The first bytes of a file, from which its format is recognised."""
    with open(file, "rb") as stream:
        return stream.read(HEAD_SIZE)


def cannot_hold(format_name: str, name: str, tensor: Tensor) -> CheckpointError:
    """The error that ``encode`` raises for a tensor that the format has no way to store."""
    return CheckpointError(f"{format_name} cannot hold {name}, which is {tensor.type_name} of shape {tensor.shape}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise Unparsed with what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unparsed(
            f"{purpose} needs {module} ({error}); install it with: pip install 'pytest-ckptguard[{extra}]'"
        ) from None
