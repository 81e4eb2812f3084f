"""Choosing the main weights among the files of one folder, and deciding whether a fault in one refuses the folder.

The files are read as sets: an index with its shards, a numbered series, or a single file. Sets whose names differ only
in format or precision are copies of one model, and the copy that loaders prefer is the main one. Where that copy is
broken, the folder is refused unless another copy is whole. These are the rules by which the common loaders look:

* transformers and diffusers take the file that ``transformers_weights`` names, or else model.safetensors, its index,
  pytorch_model.bin and its index in that order, each also with a variant such as fp16;
* PEFT takes adapter_model.safetensors or adapter_model.bin;
* mlx-lm takes every model*.safetensors, and reads no index;
* vLLM takes consolidated*.safetensors, or every *.safetensors that an index does not leave out, or every *.bin or *.pt;
* llama.cpp is given one GGUF file, finds the other parts by name, and reads no JSON.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import contents, ftw, names
from .configs import describes_model
from .errors import MalformedCheckpoint, shortened
from .files import file_size
from .findings import Findings
from .gguf_types import TENSOR_TYPES
from .info import Weights
from .names import Preference
from .sharded import WEIGHT_MAP, WeightSet, read_index, read_series, read_sharded, series_of, shard_files, siblings
from .weights import OTHER, read_file

_NOT_LISTED = "its tensors cannot be listed, so it was checked only for signs of a failed download"
_GGUF_DTYPES = {kind.dtype for kind in TENSOR_TYPES.values()}
_LOST_LISTED = 20  # of the tensors that an index lists in vain


@dataclass
class Broken:
    """A set of weights that cannot be read."""

    file: str
    error: MalformedCheckpoint
    is_only_index: bool = False  # the index is damaged or stale, and the weights themselves may be whole
    listed: Mapping[str, str] = field(default_factory=dict)  # the weight map of an index that could be read
    is_stale: bool = False  # none of the files that the index lists is there


class FolderWeights:
    """The sets of weights in one folder. A file's name is its path from ``root``."""

    def __init__(self, root: Path, findings: Findings, config: Mapping[str, Any], has_adapter: bool = False) -> None:
        self.root = root
        self.findings = findings
        self.config = config if describes_model(config) else {}
        self.has_adapter = has_adapter
        self.whole: list[WeightSet] = []
        self.broken: list[Broken] = []
        self.main: list[WeightSet] = []
        self._explicit = config.get("transformers_weights")
        self._claimed: set[str] = set()
        self._doubts: dict[str, str] = {}  # by the file of a set, why it is not known to be the model

    def read(self, files: list[str]) -> None:
        """Read every set that the folder's files belong to."""
        candidates = [name for name in files if names.holds_weights(posixpath.basename(name))]
        if names.DCP_METADATA in map(posixpath.basename, candidates) and not any(n.endswith(".distcp") for n in files):
            candidates = [name for name in candidates if posixpath.basename(name) != names.DCP_METADATA]
        # An index comes first, since it decides which files are its shards.
        for name in sorted(candidates, key=lambda name: (not name.endswith(".json"), name)):
            if name not in self._claimed:
                self.read_set(name, candidates)
        present = set(files)
        for name in files:
            match = names.PIECE_NAME.fullmatch(name) or names.UNFINISHED_NAME.fullmatch(name)
            if match and names.holds_weights(posixpath.basename(match["whole"])):
                self._add_unfinished(name, match["whole"], match["whole"] in present)

    def read_set(self, name: str, beside: list[str]) -> None:
        """Read the set that the file belongs to."""
        is_index = names.is_index(posixpath.basename(name))
        series = [] if name.endswith((".gguf", ".ftw", ".json")) else siblings(name, beside)
        self._claimed.update([name], series)
        if is_index:
            self._read_index(name, beside)
            return
        try:
            if name.endswith(".ftw"):
                raise MalformedCheckpoint(
                    f"{name} is a shard, but {ftw.INDEX_NAME} is absent or does not list it", is_absent=True
                )
            strict = self.findings.strict
            self._add(
                WeightSet(read_series(self.root, series, strict) if series else read_file(self.root, name, strict))
            )
        except MalformedCheckpoint as error:
            self.broken.append(Broken(name, error))
            self.findings.explained.update(series)

    def _add(self, found: WeightSet) -> None:
        self.whole.append(found)
        self._claimed.update(found.weights.files)

    def _add_unfinished(self, name: str, whole: str, is_there: bool) -> None:
        if is_there:
            if name.endswith(".aria2"):  # aria2 reserves the whole size, and deletes this file when it has finished
                self._doubts[whole] = f"{name} lies beside it, so its download may not have finished"
        elif not any(each.file == whole for each in self.broken):
            self.broken.append(Broken(whole, unfinished(name, whole)))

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
            present = [file for file in files if os.path.lexists(self.root / file)]
            cause = f"{name} lists only absent files, such as {files[0]}; it is stale, or they never arrived"
            faulty = {series_of(file) for file in files if file not in present}
            # What is left is no model of its own, unless it is the usual single file or a series that lacks nothing.
            rest = [file for file in present if not faulty or series_of(file) in faulty or not series_of(file)]
            self._claimed.update(file for file in rest if not names.is_usual(posixpath.basename(file)))
            self.findings.explained.update(rest)
            fault = error if present else MalformedCheckpoint(cause, is_absent=True)
            self.broken.append(Broken(name, fault, not present, index[WEIGHT_MAP], is_stale=not present))
            return
        self._add(found)
        for file in siblings(files[0], beside):
            if file not in self._claimed:
                self._add_unlisted(found.weights, file)

    def _add_unlisted(self, weights: Weights, file: str) -> None:
        """Add a part of the series that the index leaves out, unless its ``total_size`` shows that this was meant."""
        self._claimed.add(file)
        error = MalformedCheckpoint(f"{weights.file}: no entry of {WEIGHT_MAP} names the shard {file}")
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
        self.findings.tolerate(weights.file, error, "some loaders need no index")

    def choose(self, only_gguf: bool = False) -> None:
        """Fill ``main``, which stays empty if no file is a model. Refuses a model of which no copy is whole."""
        suffix = ".gguf" if only_gguf else ""
        whole = [each for each in self.whole if each.weights.file.endswith(suffix) and not self._is_side(each.weights)]
        whole = self._without_fragments(whole)
        models: dict[str, tuple[list[WeightSet], list[Broken]]] = defaultdict(lambda: ([], []))
        for found in whole:
            models[self._key(found.weights.file)][0].append(found)
        for each in self.broken:
            if each.file.endswith(suffix) and not names.is_side_weights(posixpath.basename(each.file)):
                models[self._key(each.file)][1].append(each)
        named = [key for key in (names.MODEL, names.ADAPTER)[: 1 + self.has_adapter] if key in models]
        if not named and not only_gguf and self.has_gguf_model:  # it needs no file of another format
            self.choose(only_gguf=True)
            return
        for key in list(models) if only_gguf or not named else named:
            self._choose_copy(*models[key], others=whole if key == names.MODEL else [])

    @property
    def has_gguf_model(self) -> bool:
        return any(each.weights.file.endswith(".gguf") and contents.is_gguf_model(each.weights) for each in self.whole)

    def _key(self, file: str) -> str:
        base = posixpath.basename(file)
        return names.MODEL if base == self._explicit else names.model_key(base)

    def _rank(self, file: str) -> int:
        base = posixpath.basename(file)
        if base == self._explicit:
            return -1
        rank = names.preference(base)
        return Preference.UNKNOWN if rank is None else rank

    def _is_side(self, weights: Weights) -> bool:
        if weights.format == "gguf" and not contents.is_gguf_model(weights):  # an adapter or a vocabulary, if no more
            expects_model = self.config or any(each.file.endswith(".gguf") for each in self.broken)
            return contents.is_side(weights) or self.has_gguf_model or bool(expects_model)
        if self._key(weights.file) == names.ADAPTER and self.config and not self.has_adapter:
            return True
        return contents.is_side(weights)

    def _without_fragments(self, whole: list[WeightSet]) -> list[WeightSet]:
        """Leave out files of free names that are too little, even together, to be the model of the config."""
        if not contents.states_sizes(self.config):
            return whole
        free = [each.weights for each in whole if self._is_free(each.weights)]
        tensors = {f"{weights.file}/{name}": tensor for weights in free for name, tensor in weights.tensors.items()}
        fits = contents.could_be_model(tensors, self.config)
        unlisted = [file for weights in free if weights.format == OTHER for file in weights.files]
        if unlisted and sum(file_size(self.root, file) for file in unlisted) >= contents.least_bytes(self.config):
            return whole
        if fits is None:
            reason = f"it has too few tensors, or no embedding, for the model that {names.MODEL_CONFIG} describes"
            self._doubts.update({weights.file: reason for weights in free})
        return [each for each in whole if fits is not False or not self._is_free(each.weights)]

    def _is_free(self, weights: Weights) -> bool:
        """Whether only its tensors can show that this is the model, since no loader asks for it by name."""
        base, key = posixpath.basename(weights.file), self._key(weights.file)
        is_plain = names.without_variant(names.without_number(base)).count(".") == 1 or base.endswith(".json")
        is_named = key == names.ADAPTER or (key == names.MODEL and (is_plain or base == self._explicit))
        return weights.format != "gguf" and not is_named

    def _choose_copy(self, copies: list[WeightSet], broken: list[Broken], others: list[WeightSet]) -> None:
        """Choose among the copies of one model. One of ``others`` may turn out to be a copy under another name."""
        if broken:  # a file with no tensor is no copy of anything
            copies = [each for each in copies if each.weights.tensors or each.weights.format == OTHER]
        has_free_name = not copies
        copies = copies or [each for each in others if self._is_same_model(each.weights, broken)]
        if not copies:
            raise min(broken, key=lambda each: (each.is_stale, self._rank(each.file))).error
        best = min(self._rank(each.weights.file) for each in copies)
        chosen = [each for each in copies if self._rank(each.weights.file) == best]
        self.main += chosen
        first = chosen[0].weights
        for each in broken:
            # The index lists these files and more, such as that of a prediction layer, which the model may not need.
            is_rest = {posixpath.basename(file) for file in first.files} < set(each.listed.values())
            if is_rest:
                chosen[0].lost = [name for name in each.listed if name not in first.tensors]
            elif self._rank(each.file) > best:
                continue  # no loader prefers it
            self.broken.remove(each)
            is_doubt = not (each.is_only_index or is_rest) or (has_free_name and first.format != "gguf")
            self.findings.tolerate(each.file, each.error, f"{first.file} was read in its place", is_main=is_doubt)

    def _is_same_model(self, weights: Weights, broken: list[Broken]) -> bool:
        """Whether weights of a free name can stand in for the usual ones."""
        if weights.format == "gguf":
            return contents.is_gguf_model(weights)
        if weights.format == OTHER or self._key(weights.file) == names.ADAPTER:
            return False
        if any(each.listed and each.listed.keys() <= weights.tensors.keys() for each in broken):
            return True
        # Beside a damaged index, such a file may be one of its shards.
        if any(each.is_only_index and not each.is_stale for each in broken):
            return False
        return contents.states_sizes(self.config) and bool(contents.could_be_model(weights.tensors, self.config))

    def report(self) -> None:
        """Add every set to the result, the main ones first, and list what is amiss in each."""
        main = {each.weights.file for each in self.main}
        for found in sorted(
            self.whole, key=lambda each: (each.weights.file not in main, self._rank(each.weights.file))
        ):
            found.weights.is_main = found.weights.file in main or self._completes_main(found.weights)
            self.findings.add(found.weights)
            self._report_set(found)
        for each in self.broken:
            self.findings.tolerate(each.file, each.error, "a loader need not read it")

    def _completes_main(self, weights: Weights) -> bool:
        """Whether mlx-lm would add these tensors to those of the main weights, as it does model.mtp.safetensors."""
        base = posixpath.basename(weights.file)
        is_found = base.startswith("model") and base.endswith(".safetensors") and bool(weights.tensors)
        first = self.main[0].weights if self.main else None
        return bool(
            is_found and first and first.format == weights.format and first.tensors.keys().isdisjoint(weights.tensors)
        )

    def _report_set(self, found: WeightSet) -> None:
        weights, findings = found.weights, self.findings
        if weights.format == OTHER:
            findings.note(weights.file, _NOT_LISTED, is_main=weights.is_main)
        for name, tensor in weights.tensors.items() if weights.format == "gguf" else ():
            if tensor.dtype not in _GGUF_DTYPES:
                reason = f"the size of its {tensor.dtype} is not known to this version"
                findings.note(tensor.file, reason, tensor=name, is_main=weights.is_main)
        if found.lost and findings.strict:
            message = f"{weights.file}: the index lists {shortened(found.lost[0])}, but it is in no shard"
            raise MalformedCheckpoint(message, is_absent=True)
        # A contract knows which tensors the model needs, and under which names.
        is_own_doubt = weights.is_main and not findings.has_contract
        for name in found.lost[:_LOST_LISTED]:
            reason = "the index lists it and no shard has it; only a contract can tell whether the model needs it"
            findings.note(weights.file, reason, tensor=name, is_main=is_own_doubt)
        doubts = [self._doubts.get(file) for file in weights.files] if weights.is_main else []
        if weights.is_main and weights.format != OTHER:
            doubts.append(contents.ungathered(weights) if weights.tensors else "it holds no tensor")
        base = posixpath.basename(weights.file)
        if is_own_doubt and (names.needs_config(base) or self._key(base) == names.ADAPTER):
            doubts.append(contents.wrapped(weights))
        for doubt in filter(None, doubts):
            findings.note(weights.file, doubt, is_main=True)


def unfinished(name: str, whole: str) -> MalformedCheckpoint:
    """The refusal of a piece, or of what a download tool has left, in place of the file ``whole``."""
    if names.PIECE_NAME.fullmatch(name):
        advice = (
            f"is one piece of {whole}; join the pieces in their order, as with `cat`, since no loader reads them apart"
        )
    else:
        advice = f"stands in for {whole}, whose download has not finished"
    return MalformedCheckpoint(f"{name} {advice}", is_absent=True)
