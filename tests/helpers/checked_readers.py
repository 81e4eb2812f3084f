"""A strict reader of each container, made of named checks, any one of which can be taken out.

They share no code with the package. Each returns the bytes of every tensor.
"""

import ast
import io
import json
import math
import re
import struct
import zipfile
import zlib
from itertools import pairwise

import numpy as np
import pytest

INT64 = 2**63
TORCH_WIDTHS = {
    **{f"{sign}int{8 * width}": width for sign in ("", "u") for width in (1, 2, 4, 8)},
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8},
}


class Refused(Exception):
    """Its argument is the name of the check."""


def checks(lacking=None):
    def check(name, holds):
        if not holds and name != lacking:
            raise Refused(name)
        return holds

    return check


def whole(value):
    return type(value) is int and 0 <= value < INT64


def parse_json(check, data):
    def members(pairs):
        is_entry = not {"dtype", "nbytes"}.isdisjoint(dict(pairs))
        check("unique fields" if is_entry else "unique keys", len(dict(pairs)) == len(pairs))
        return dict(pairs)

    def number(text):
        check("finite", math.isfinite(float(text)))
        return float(text)

    def integer(text):
        check("small integers", not is_ftw or abs(int(text)) < INT64 or b'"ckptguard"' not in data)
        return int(text)

    text = data.decode(errors="replace")
    is_ftw = "freetoken_weight" in text
    check("depth", "[" * 100 not in text)
    check("utf-8", text.encode() == data)
    check("no bom", not text.startswith("\ufeff"))
    decoder = json.JSONDecoder(object_pairs_hook=members, parse_float=number, parse_constant=number, parse_int=integer)
    text = text.lstrip("\ufeff")
    try:
        document, end = decoder.raw_decode(text)
    except json.JSONDecodeError:
        check("json", False)
        raise
    check("nothing after json", not text[end:].strip())
    check("root object", isinstance(document, dict))
    return document


def file_bytes(check, path):
    check("no link loop", not path.is_symlink() or path.readlink().name != path.name)
    check("file exists", path.is_file())
    return path.read_bytes()


def read_safetensors(check, file):
    data = file_bytes(check, file)
    length = int.from_bytes(data[:8], "little")
    check("length limit", length <= 10**8)
    check("length in file", 0 < length <= len(data) - 8)
    header, body = parse_json(check, data[8 : 8 + length]), data[8 + length :]
    metadata = header.pop("__metadata__", {})
    check("metadata", isinstance(metadata, dict) and all(type(value) is str for value in metadata.values()))
    ranges = {}
    for name, entry in header.items():
        check("entry", isinstance(entry, dict) and entry.keys() == {"dtype", "shape", "data_offsets"})
        width = {"F16": 2, "BF16": 2, "F32": 4}.get(entry["dtype"])
        is_typed = check("dtype", width is not None)
        is_shaped = check("shape", isinstance(entry["shape"], list) and all(map(whole, entry["shape"])))
        is_shaped = is_shaped and check("element count", math.prod(entry["shape"]) < INT64)
        check("offsets", len(entry["data_offsets"]) == 2 and all(map(whole, entry["data_offsets"])))
        begin, end = map(int, entry["data_offsets"][:2])
        if not check("range order", begin <= end):
            begin, end = end, begin
        check("range length", not (is_typed and is_shaped) or end - begin == width * math.prod(entry["shape"]))
        ranges[name] = (begin, end)
    position = 0
    for begin, end in sorted(ranges.values()):
        check("no gap", begin <= position)
        check("no overlap", begin >= position)
        position = max(position, end)
    check("data size", position == len(body))
    return {name: body[begin:end] for name, (begin, end) in ranges.items()}


def read_shards(check, file):
    index = parse_json(check, file.read_bytes())
    listed = index.get("weight_map")
    check("weight map", listed and isinstance(listed, dict))
    check("shard name", all(type(shard) is str for shard in listed.values()))
    shards = {shard: read_safetensors(check, file.parent / shard) for shard in sorted(set(listed.values()))}
    check("all shards listed", {path.name for path in file.parent.glob("*.safetensors")} <= set(shards))
    check("listed tensors exist", all(name in shards[shard] for name, shard in listed.items()))
    return {name: data for shard in shards.values() for name, data in shard.items()}


def read_ftw(check, file):
    index = parse_json(check, file.read_bytes())

    def field(entry, key, kind):
        check("object", isinstance(entry, dict))
        check("field present", key in entry)
        check(
            "integer" if kind is int else "field type", whole(entry[key]) if kind is int else type(entry[key]) is kind
        )
        return entry[key]

    def tile(label, ranges):
        position = 0
        for start, size in sorted(ranges):
            if check(f"{label} aligned", start % 4096 == 0) and check("range end", start + max(size, 4096) < INT64):
                check(f"{label} no gap", start <= position)
                check(f"{label} no overlap", start >= position)
            position = position + size + -size % 4096 if start >= position else position
        check(f"{label} total", position == total - total % 4096)

    check("format", field(index, "format", str) == "freetoken_weight")
    check("version", field(index, "version", int) == 1)
    check("align", field(index, "align", int) == 4096)
    limit, total = field(index, "shard_limit", int), field(index, "total_bytes", int)
    check("limit", limit > 0 and limit % 4096 == 0)
    check("total aligned", total % 4096 == 0)
    shards, tensors = field(index, "shards", list), field(index, "tensors", list)
    check("shards iff tensors", bool(shards) == bool(tensors))
    slices = []
    for shard in shards:
        name, start, size = field(shard, "file", str), field(shard, "global_off", int), field(shard, "nbytes", int)
        check("plain name", name not in ("", "..") and not re.search(r"[/\\\0\ud800-\udfff]", name))
        check("shard aligned", size % 4096 == 0)
        check("within limit", size <= limit or not limit)
        check("not empty", size or not total)
        slices.append((start, size, file_bytes(check, file.parent / name)))
        check("file size", len(slices[-1][2]) == size)
    check("unique files", len({shard["file"] for shard in shards}) == len(shards))
    if all(size % 4096 == 0 for _, size, _ in slices):
        tile("shard", [(start, size) for start, size, _ in slices])
    for entry in tensors:
        field(entry, "name", str), field(entry, "kind", str), field(entry, "global_off", int)
        width = TORCH_WIDTHS.get(field(entry, "dtype", str))
        is_typed = check("dtype", width is not None or type(entry["dtype"]) is not str) and width
        shape, size = field(entry, "shape", list), field(entry, "nbytes", int)
        if isinstance(shape, list) and check("dimensions", all(map(whole, shape))) and is_typed:
            fits = check("shape overflow", math.prod(axis or 1 for axis in shape) * width < INT64)
            check("nbytes", size == math.prod(shape) * width or not fits)
    check("unique names", len({entry["name"] for entry in tensors}) == len(tensors))
    tile("tensor", [(entry["global_off"], entry["nbytes"]) for entry in tensors])
    _check_banks(check, index.get("expert_bank_num_layers"), [t for t in tensors if t["kind"] == "experts_bank"])
    stream = b"".join(data for _, _, data in sorted(slices))
    return {entry["name"]: stream[int(entry["global_off"]) :][: entry["nbytes"]] for entry in tensors}


def _check_banks(check, layers, banks):
    names = {entry["name"] for entry in banks}
    for entry in banks:
        base, mark, _ = entry["name"].partition("#L")
        check("bank one way", not (mark and base in names))
        check("bank rows", mark or entry["shape"][0] % layers == 0)
        check("bank layers", not mark or all(f"{base}#L{layer:05d}" in names for layer in range(layers)))


def read_gguf(check, file):
    keys, tensors = _read_gguf_part(check, file)
    count = len(list(file.parent.glob("*.gguf"))) if "split.count" in keys else 1
    is_counted = check("split count", count == 1 or file.name.endswith(f"{keys['split.count']:05d}.gguf"))
    for number in range(1, keys["split.count"] if is_counted and count > 1 else count):
        part_keys, more = _read_gguf_part(check, file.with_name(file.name.replace("00001", f"{number + 1:05d}", 1)))
        check("split number", part_keys["split.no"] == number)
        tensors += more
    check("split tensors", keys.get("split.tensors.count", len(tensors)) == len(tensors))
    check("one shape for a name", len({name for name, _, _ in tensors}) == len({(n, len(d)) for n, _, d in tensors}))
    check("unique names", len({(name, len(data)) for name, _, data in tensors}) == len(tensors))
    if check("architecture", "general.architecture" in keys):
        check("family keys", {"llama.block_count", "llama.embedding_length"} <= keys.keys())
    check("quantization version", "general.quantization_version" in keys or all(kind != 8 for _, kind, _ in tensors))
    return {name: data for name, _, data in tensors}


def _read_gguf_part(check, file):
    data = file_bytes(check, file)
    stream = io.BytesIO(data)

    def take(count):
        check("within file", stream.tell() + count <= len(data))
        return stream.read(min(count, len(data)))

    def number(code):
        return struct.unpack(f"<{code}", take(struct.calcsize(f"<{code}")))[0]

    def value(kind):
        if not check("value type", kind <= 12):
            return None
        if kind == 8:
            return take(number("Q"))
        if kind == 9:
            inner, count = number("I"), number("Q")
            check("within file", count <= len(data))
            return [value(inner) for _ in range(min(count, len(data)))] if check("item type", inner <= 12) else []
        found = number("BbHhIifB..Qqd"[kind])
        check("bool", kind != 7 or found < 2)
        return found

    check("magic", take(4) == b"GGUF")
    check("version", number("I") in (2, 3))
    tensor_count, key_count, keys = number("Q"), number("Q"), {}
    check("counts", tensor_count < len(data))
    for _ in range(key_count):
        key = value(8).decode("latin-1")
        check("key present", key)
        check("ascii key", key.isascii())
        check("key length", len(key) < 2**16)
        check("unique keys", key not in keys)
        kind = number("I")
        keys[key] = value(kind)
        check("alignment type", key != "general.alignment" or kind == 4)
    alignment = keys.get("general.alignment", 32)
    check("alignment", alignment and alignment % 8 == 0)
    records = [
        (value(8), [number("Q") for _ in range(number("I"))], number("I"), number("Q")) for _ in range(tensor_count)
    ]
    check("zero padding", not any(take(-stream.tell() % alignment)))
    tensors, ranges = [], []
    for name, sizes, kind, offset in records:
        check("name", 0 < len(name) <= 64)
        check("rank", len(sizes) <= 4)
        if check("tensor type", kind in (0, 1, 8)) and check("element count", math.prod(sizes) < INT64):
            block, width = {0: (1, 4), 1: (1, 2), 8: (32, 34)}[kind]
            check("whole blocks", (sizes or [1])[0] % block == 0)
            check("offset aligned", offset % alignment == 0)
            start, size = stream.tell() + offset, math.prod(sizes) * width // block
            check("data in file", start + size <= len(data))
            ranges += [(start, start + size)] if size else []
            tensors.append((name.decode(), kind, data[start : start + size]))
        else:
            tensors.append((name.decode(), kind, b""))
    check("no overlap", all(end <= start for (_, end), (start, _) in pairwise(sorted(ranges))))
    return keys, tensors


def _zip_members(check, file):
    """By name. The checksum is compared here, where it can be left out."""
    check("zip", zipfile.is_zipfile(file))
    with zipfile.ZipFile(file) as archive:
        members = {}
        for info in archive.infolist():
            stated, info.CRC = info.CRC, None
            members[info.filename] = archive.read(info)
            check("crc", zlib.crc32(members[info.filename]) == stated)
    return members


def read_npz(check, file):
    tensors = {}
    for name, data in _zip_members(check, file).items():
        check("magic", data[:6] == b"\x93NUMPY")
        check("version", data[6] in (1, 2, 3))
        begin = 10 if data[6] == 1 else 12
        end = begin + int.from_bytes(data[8:begin], "little")
        header = ast.literal_eval(data[begin:end].decode())
        check("dict", isinstance(header, dict))
        check("keys", header.keys() == {"descr", "fortran_order", "shape"})
        check("order", type(header.get("fortran_order", False)) is bool)
        shape, body = header["shape"], data[end:]
        is_shaped = check("shape", isinstance(shape, tuple) and all(map(whole, shape)))
        is_typed = check("descr", header["descr"] in ("<f2", "<f4"))
        is_sized = is_shaped and is_typed and check("size", len(body) >= math.prod(shape) * int(header["descr"][2]))
        if is_sized and header.get("fortran_order"):
            body = np.frombuffer(body, header["descr"]).reshape(shape, order="F").tobytes()
        tensors[name.removesuffix(".npy")] = body
    return tensors


def read_torch(check, file):
    """With torch's weights-only unpickler, and storages that are checked here."""
    torch = pytest.importorskip("torch")
    members = {name.partition("/")[2]: data for name, data in _zip_members(check, file).items()}
    check("version", members.get("version", b"").strip() == b"3")
    check("byteorder", members.get("byteorder", b"little") == b"little")
    check("pickle present", "data.pkl" in members)
    check("pickle whole", members["data.pkl"].endswith(b"."))
    unpickler = torch._weights_only_unpickler.Unpickler(io.BytesIO(members["data.pkl"]))

    def storage(record):
        _, kind, key, _, count = record
        size, data = count * kind.dtype.itemsize, members.get(f"data/{key}")
        check("storage size", not check("storage present", data is not None) or len(data) == size)
        held = torch.tensor(list((data or b"").ljust(size, b"\0")), dtype=torch.uint8).untyped_storage()
        return torch.storage.TypedStorage(wrap_storage=held, dtype=kind.dtype, _internal=True)

    unpickler.persistent_load = storage
    root = unpickler.load()
    check("mapping", isinstance(root, dict))
    return {
        name: bytes(tensor.reshape(-1).clone().view(torch.uint8).numpy()) if tensor.numel() else b""
        for name, tensor in root.items()
    }
