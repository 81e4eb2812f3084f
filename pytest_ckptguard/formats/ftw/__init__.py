"""FreeToken's FTW v1: a JSON index, and headerless shards that are slices of one byte stream."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Extent, cannot_hold
from pytest_ckptguard.formats.content import Changes, Piece, Span, pieces, sliced
from pytest_ckptguard.formats.ftw.draft import Draft, writer_starts
from pytest_ckptguard.formats.ftw.faults import INDEX_RULES
from pytest_ckptguard.formats.ftw.index import OFFSET, TAG, check_index, in_stream_order, padded
from pytest_ckptguard.formats.ftw.variants import VALID_RULES
from pytest_ckptguard.formats.index_rules import Indexed
from pytest_ckptguard.formats.json_text import Json, is_index_with
from pytest_ckptguard.formats.tensor import Tensor, from_torch_name, torch_name

RULES = {"index": INDEX_RULES, "valid": VALID_RULES}


class Ftw(Indexed):
    name = "FTW"
    suffixes = (f"{TAG}.json",)
    rules = RULES

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        try:
            check_index(self.index)
        except CheckpointError as error:
            raise CheckpointError(f"{file.name}: {error}") from None
        self.shard_spans = {shard["file"]: self._span(shard) for shard in in_stream_order(self.index["shards"])}
        self.stream = list(self.shard_spans.values())
        self.files |= {name: Extent(0, len(span)) for name, span in self.shard_spans.items()}
        self.entries: dict[str, Json] = {entry["name"]: entry for entry in self.index["tensors"]}
        self.tensors = {name: self._tensor(entry) for name, entry in self.entries.items()}

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return is_index_with(file, head, TAG, lambda index: index.get("format") == TAG)

    def sample_shard(self) -> str | None:
        return next((name for name, span in reversed(self.shard_spans.items()) if span.length), None)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        draft = Draft(self)
        draft.stream.clear()
        draft.tensors.clear()
        position = 0
        for name, tensor in tensors.items():
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
            fields = {"dtype": tensor.type_name, "shape": list(tensor.shape), OFFSET: position, "nbytes": tensor.nbytes}
            draft.tensors.append({**self.entries.get(name, {"name": name, "kind": "weight"}), **fields})
            draft.stream += self._padded_content(name, tensor)
            position += padded(tensor.nbytes)
        draft.index["total_bytes"] = position
        draft.cut(writer_starts(draft.tensors, self.index["shard_limit"]))
        if isinstance(counts := self.index.get("counts"), dict):  # the converter's note of how many of each kind
            before, after = (
                Counter(entry["kind"] for entry in part) for part in (self.index["tensors"], draft.tensors)
            )
            draft.index["counts"] = {kind: after[kind] if old == before[kind] else old for kind, old in counts.items()}
        return draft.changes()

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return torch_name(tensor) is not None

    def _padded_content(self, name: str, tensor: Tensor) -> list[Piece]:
        if tensor is self.tensors.get(name):  # with its own padding, so that an untouched shard is seen to be so
            start = self.entries[name][OFFSET]
            return sliced(self.stream, start, start + padded(tensor.nbytes))
        return [*pieces(tensor.content()), bytes(padded(tensor.nbytes) - tensor.nbytes)]

    def _span(self, shard: Json) -> Span:
        path = self.folder / shard["file"]
        if not path.is_file():
            raise CheckpointError(f"{self.file.name} lists the shard {path.name}, and there is no such file")
        span = Span.of(path)
        if span.length != shard["nbytes"]:
            raise CheckpointError(f"{path.name} has {span.length} bytes, and {self.file.name} lists {shard['nbytes']}")
        return span

    def _tensor(self, entry: Json) -> Tensor:
        name, start, size = entry["name"], entry[OFFSET], entry["nbytes"]
        tensor = from_torch_name(
            entry["dtype"], tuple(entry["shape"]), lambda: sliced(self.stream, start, start + size)
        )
        if tensor is None:
            raise CheckpointError(f"{self.file.name}: {name} has the unknown dtype {entry['dtype']!r}")
        if tensor.nbytes != size:
            raise CheckpointError(f"{self.file.name}: {name} needs {tensor.nbytes} bytes, and its nbytes is {size}")
        return tensor
