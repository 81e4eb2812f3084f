"""One part of a checkpoint: a file, an index with its shards, or a state dict inside a file."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property

from pytest_ckptguard.formats.layout import Layout

SEPARATOR = "::"


class Kind(Flag):
    """What cases can damage in a part. A safetensors file is ``FILE | TENSORS``, and a state dict is ``TENSORS``."""

    FILE = auto()  # the bytes and the container
    INDEX = auto()  # the file that lists the shards
    TENSORS = auto()
    CONFIG = auto()  # the config of a model
    SIDE_CONFIG = auto()  # any other JSON or YAML file, such as a scheduler's or a vocabulary
    OPTIMIZER = auto()


@dataclass(frozen=True, eq=False)
class Part:
    """A part, with the layout through which the groups of the catalogue see it."""

    name: str  # the file's path inside the checkpoint, then "::KEY" for something inside the file
    kind: Kind
    layout: Layout
    is_default: bool = False  # it is the checkpoint's main weights, or their config
    has_bare_ids: bool = False  # it belongs to the only model that the loader uses, so its cases' ids do not name it
    bare_prefix: str = ""  # stands before a tensor's name in an id that does not name the part
    is_optional: bool = False  # a loader may do without its main file, so the absence of that is no fault
    needs_evidence: bool = False  # a case that loads is a gap only if the result differs from the control's

    @cached_property
    def file(self) -> str:
        """The path of the part's main file inside the checkpoint."""
        return self.name if self.is_config_file else self.layout.name_of(self.layout.format.file.name)

    @property
    def is_config_file(self) -> bool:
        """Whether the part is a JSON or YAML file."""
        return self.name == self.layout.config_file

    @cached_property
    def listed_names(self) -> list[str]:
        """What a report lists for the part: its name, and for an index also the shards."""
        if Kind.FILE not in self.kind:
            return [self.name]
        files = [self.layout.name_of(name) for name in self.layout.format.files]
        return files[1:] if self.ignores_index else files

    @property
    def ignores_index(self) -> bool:
        """Whether the loader finds the shards without reading their index."""
        return Kind.FILE in self.kind and self.layout.format.is_index and Kind.INDEX not in self.kind

    def prefix_for(self, target: str) -> str:
        """The PART in the id of a case with this target. It is empty where the id needs none."""
        return "" if self.has_bare_ids or target in self.listed_names else self.name

    def spellings(self, target: str) -> set[str]:
        """Return the ways to write a target in an id. The main weights and their config may be named or left out."""
        is_file = target in self.listed_names
        named = target if is_file else SEPARATOR.join(filter(None, (self.name, target)))
        # Stored ids took an index at the root for the main weights, even beside model.safetensors.
        if not (self.is_default or self.has_bare_ids or (Kind.INDEX in self.kind and "/" not in self.name)):
            return {named}
        return {named, target.rpartition("/")[2] if is_file else self.bare_prefix + target}
