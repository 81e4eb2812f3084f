"""The faults and valid variants of an .npz file."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_ckptguard.formats.archive import NO_DIRECTORY, Member, members_edit, replaced
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES, NO_TENSORS
from pytest_ckptguard.formats.content import Piece, Span
from pytest_ckptguard.formats.json_text import reversed_keys, without
from pytest_ckptguard.formats.npz.container import SUFFIX, NpzContainer, framed, header_of, is_big_endian, npy_member
from pytest_ckptguard.formats.tensor import Tensor

Header = dict[str, Any]


def _sample(stored: NpzContainer, is_fit: Callable[[Tensor], object] = lambda tensor: tensor.shape) -> str | None:
    """The last fit array that has data, and that can be written again with its dtype."""
    names = (name for name, tensor in reversed(stored.tensors.items()) if tensor.nbytes and is_fit(tensor))
    return next((name for name in names if not is_big_endian(stored.members[name + SUFFIX])), None)


def _member_rule(name: str, summary: str, change: Callable[[Member, Tensor], list[Member]], *names: str) -> Rule:
    def edits(stored: NpzContainer) -> Iterator[Edit]:
        if (array := _sample(stored)) is not None:
            new = change(stored.members[array + SUFFIX], stored.tensors[array])
            yield members_edit(stored, replaced(stored, array + SUFFIX, *new), array, array, *names)

    return Rule(name, summary, edits)


def _start_rule(name: str, summary: str, start: Callable[[Header], bytes], *names: str) -> Rule:
    def change(member: Member, tensor: Tensor) -> list[Member]:
        return [npy_member(member.name.removesuffix(SUFFIX), tensor, member.is_deflated, start(header_of(tensor)))]

    return _member_rule(name, summary, change, *names)


def _field_rule(name: str, summary: str, key: str, value: Callable[[Any], Any]) -> Rule:
    return _start_rule(name, summary, lambda header: framed({**header, key: value(header.get(key))}), key)


def _absent_rule(key: str) -> Rule:
    name = f"{key.replace('_', '-')}-absent"
    return _start_rule(name, f"an array's header has no `{key}`", lambda header: framed(without(header, key)), key)


def _bare_npy(stored: NpzContainer) -> Iterator[Edit]:
    if (array := _sample(stored)) is not None:
        content = stored.members[array + SUFFIX].content
        yield Edit(
            lambda _: {stored.file.name: content()},
            stored.file.name,
            names=("zip", "archive", "npy", "npz", stored.file.name),
        )


def _other_compression(stored: NpzContainer) -> Iterator[Edit]:
    members = [member._replace(is_deflated=not stored.is_deflated) for member in stored.members.values()]
    yield members_edit(stored, members)._replace(detail="it is stored" if stored.is_deflated else "it is deflated")


def _reversed(stored: NpzContainer) -> Iterator[Edit]:
    if len(stored.members) > 1:
        yield members_edit(stored, list(stored.members.values())[::-1])


def _fortran_order(stored: NpzContainer) -> Iterator[Edit]:
    if (name := _sample(stored, lambda tensor: sum(size > 1 for size in tensor.shape) > 1)) is not None:
        yield members_edit(stored, replaced(stored, name + SUFFIX, _by_column(stored, name)), name)


def _all_by_column(stored: NpzContainer) -> Iterator[Edit]:
    names = [name for name in stored.tensors if not is_big_endian(stored.members[name + SUFFIX])]
    members = {**stored.members, **{name + SUFFIX: _by_column(stored, name) for name in names}}
    yield members_edit(stored, list(members.values()))


def _by_column(stored: NpzContainer, name: str) -> Member:
    tensor = stored.tensors[name]
    by_column = Tensor(tensor.dtype, tensor.shape, lambda: tensor.array().tobytes("F"))
    return npy_member(name, by_column, stored.is_deflated, framed({**header_of(tensor), "fortran_order": True}))


def _unpadded(text: str) -> bytes:
    """A header of version 1 with exactly this text."""
    return b"\x93NUMPY\1\0" + (len(text) + 1).to_bytes(2, "little") + text.encode() + b"\n"


def _compact(header: Header) -> bytes:
    return _unpadded(repr(header).replace("'", '"').replace(" ", ""))


def _commented(stored: NpzContainer) -> Iterator[Edit]:
    # The length of the comment is the archive's last field.
    end, comment = stored.files[stored.file.name].data_end, b"ckptguard"
    content: list[Piece] = [Span(stored.file, 0, end - 2), len(comment).to_bytes(2, "little"), comment]
    yield Edit(lambda _: {stored.file.name: content}, stored.file.name)


HEADER_RULES = (
    NO_DIRECTORY,
    Rule("bare-npy", "the file is one array and no archive", _bare_npy),
    _member_rule(
        "bad-crc", "a bit is flipped in an array", lambda m, _: [m._replace(is_deflated=False, has_bad_crc=True)], "crc"
    ),
    _start_rule("magic", "an array's magic is wrong", lambda header: framed(header, magic=b"\x93NUMPX"), "magic"),
    _start_rule("version", "an array's version is 9", lambda header: framed(header, version=9), "version"),
    _start_rule("not-dict", "an array's header is a list", lambda header: framed([header]), "header"),
    *map(_absent_rule, ("descr", "fortran_order", "shape")),
    _field_rule("key-unknown", "an array's header has a fourth key", "ckptguard", lambda _: 1),
    _field_rule("descr-unknown", "an array's `descr` is unknown", "descr", lambda _: "<f33"),
    _field_rule("order-string", "an array's `fortran_order` is a string", "fortran_order", lambda _: ""),
    _field_rule("shape-string", "an array's shape is a string", "shape", str),
    _field_rule("shape-negative", "two dimensions are -1", "shape", lambda shape: (*shape, -1, -1)),
    _member_rule(
        "data-short", "an array lacks an element", lambda m, tensor: [m.cut_to(m.size - tensor.dtype.itemsize)]
    ),
)
VALID_RULES = (
    Rule("compression", "a stored archive is deflated, or a deflated one is stored", _other_compression),
    Rule("member-order", "the arrays are in reverse order", _reversed),
    Rule("fortran-order", "an array is stored by column", _fortran_order),
    _start_rule("header-v2", "an array's header is of version 2", lambda header: framed(header, version=2)),
    _start_rule("header-v3", "an array's header is of version 3", lambda header: framed(header, version=3)),
    _start_rule("header-key-order", "a header's keys are in reverse order", lambda h: framed(reversed_keys(h))),
    _start_rule("header-spelling", "a header has double quotes, no spaces and no padding", _compact),
    _start_rule("header-long", "a header is padded past 255 bytes", lambda h: _unpadded(repr(h).ljust(501))),
    Rule("all-fortran-order", "every array is stored by column", _all_by_column),
    Rule("archive-comment", "the archive ends with a comment", _commented),
)
RULES = {"header": HEADER_RULES, "valid": VALID_RULES, "contents": (*CONTENTS_RULES, NO_TENSORS)}
