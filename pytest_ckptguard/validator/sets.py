"""Reading the files of one folder as sets of weights: an index with its shards, a numbered series, or a single file."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import names
from .errors import MalformedCheckpoint
from .findings import Findings
from .info import OTHER, Weights
from .sharded import WEIGHT_MAP, WeightSet, read_index, read_series, read_sharded, series_of, shard_files, siblings
from .weights import read_file


@dataclass
class Broken:
    """A set of weights that cannot be read."""

    file: str
    error: MalformedCheckpoint
    is_only_index: bool = False  # the index is damaged or stale, and the weights themselves may be whole
    listed: Mapping[str, str] = field(default_factory=dict)  # the weight map of an index that could be read

    @property
    def is_stale(self) -> bool:
        """Whether it is an index none of whose files is there."""
        return self.is_only_index and bool(self.listed)


class FolderSets:
    """The sets in one folder, whole and broken. A file's name is its path from ``root``."""

    def __init__(self, root: Path, findings: Findings) -> None:
        self.root = root
        self.findings = findings
        self.whole: list[WeightSet] = []
        self.broken: list[Broken] = []
        self._claimed: set[str] = set()

    def read(self, files: list[str]) -> None:
        """Read every set that the folder's files belong to."""
        candidates = [name for name in files if names.holds_weights(posixpath.basename(name))]
        candidates = [name for name in candidates if not names.header_of(name)]
        if not any(name.endswith(".distcp") for name in files):  # other programs write a .metadata too
            candidates = [name for name in candidates if posixpath.basename(name) != names.DCP_METADATA]
        # An index comes first, since it decides which files are its shards.
        for name in sorted(candidates, key=lambda name: not name.endswith(".json")):
            if name not in self._claimed:
                self.read_set(name, candidates)
        for name in files:
            match = names.PIECE_NAME.fullmatch(name) or names.UNFINISHED_NAME.fullmatch(name)
            if match and names.holds_weights(posixpath.basename(match["whole"])):
                self._add_unfinished(name, match["whole"])
            header = names.header_of(name)
            if header and header not in self._claimed and name not in self._claimed:
                self._claimed.add(header)
                message = f"{header} does not exist, and without it {name} is bare data"
                self.broken.append(Broken(header, MalformedCheckpoint(message, is_absent=True)))

    def read_set(self, name: str, beside: list[str]) -> None:
        """Read the set that the file belongs to."""
        series = [] if name.endswith((".gguf", ".json")) else siblings(name, beside)
        self._claimed.update([name], series)
        if names.is_index(posixpath.basename(name)):
            self._read_index(name, beside)
            return
        try:
            self._add(WeightSet(self._read_unlisted(name, series)))
        except MalformedCheckpoint as error:
            self.broken.append(Broken(name, error))
            self.findings.explained.update(series)

    def report(self, main: list[WeightSet]) -> None:
        """Add every set to the result, the main ones first."""
        files = {found.weights.file for found in main}
        for found in main:
            self.findings.add(found, is_main=True)
        for found in sorted(self.whole, key=lambda found: names.rank(posixpath.basename(found.weights.file))):
            if found.weights.file not in files:
                self.findings.add(found, is_main=False)
        for broken in self.broken:
            self.findings.tolerate(broken.file, broken.error, "a loader need not read it")

    def _add(self, found: WeightSet) -> None:
        self.whole.append(found)
        self._claimed.update(found.weights.files)

    def _read_unlisted(self, name: str, series: list[str]) -> Weights:
        if series:
            return read_series(self.root, series, self.findings.strict)
        return read_file(self.root, name, self.findings.strict)

    def _add_unfinished(self, name: str, whole: str) -> None:
        if whole not in self._claimed:
            self._claimed.add(whole)
            self.broken.append(Broken(whole, unfinished(name, whole)))
        elif name.endswith(".aria2"):  # aria2 reserves the whole size, and deletes this file when it has finished
            for found in self.whole:
                if whole in found.weights.files:
                    found.doubts.append(f"{name} lies beside it, so its download may not have finished")

    def _read_index(self, name: str, beside: list[str]) -> None:
        try:
            index = read_index(self.root, name, self.findings.strict)
        except MalformedCheckpoint as error:
            self.broken.append(Broken(name, error, is_only_index=True))
            return
        files = list(shard_files(index, name).values())
        try:
            found = read_sharded(self.root, name, index, self.findings.strict)
        except MalformedCheckpoint as error:
            self._add_broken_index(Broken(name, error, listed=index[WEIGHT_MAP]), files)
            return
        self._add(found)
        for file in siblings(files[0], beside):
            if file not in self._claimed:
                self._add_unlisted_shard(found.weights, file)

    def _add_broken_index(self, index: Broken, files: list[str]) -> None:
        self.broken.append(index)
        present = [file for file in files if os.path.lexists(self.root / file)]
        if not present:
            message = f"{index.file} lists only absent files, such as {files[0]}; it is stale, or they never arrived"
            index.error, index.is_only_index = MalformedCheckpoint(message, is_absent=True), True
        # What is left is no model of its own, unless it is the usual single file or a series that lacks nothing.
        lacking = {series_of(file) for file in set(files).difference(present)}
        rest = [file for file in present if not lacking or series_of(file) in (None, *lacking)]
        self._claimed.update(file for file in rest if not names.is_usual(posixpath.basename(file)))
        self.findings.explained.update(rest)

    def _add_unlisted_shard(self, weights: Weights, file: str) -> None:
        """Add a part of the series that the index leaves out, unless its ``total_size`` shows that this was meant."""
        self._claimed.add(file)
        if weights.metadata.get("total_size") == sum(tensor.nbytes for tensor in weights.tensors.values()):
            self.findings.note(file, f"{weights.file} leaves it out")
            return
        try:
            part = read_file(self.root, file, self.findings.strict)
        except MalformedCheckpoint as fault:
            self.findings.tolerate(file, fault, f"{weights.file} leaves it out", is_main=True)
            return
        weights.files += (file,)
        if weights.format != OTHER:
            weights.tensors = {**part.tensors, **weights.tensors}
        error = MalformedCheckpoint(f"{weights.file}: no entry of {WEIGHT_MAP} names the shard {file}")
        self.findings.tolerate(weights.file, error, "some loaders need no index")


def unfinished(name: str, whole: str) -> MalformedCheckpoint:
    """The refusal of a piece, or of what a download tool has left, in place of the file ``whole``."""
    if names.PIECE_NAME.fullmatch(name):
        problem = f"is one piece of {whole}, and no loader reads those apart; join the pieces in order, as with `cat`"
    else:
        problem = f"stands in for {whole}, whose download has not finished"
    return MalformedCheckpoint(f"{name} {problem}", is_absent=True)
