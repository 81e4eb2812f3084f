"""The faults and valid variants of a .nemo file."""

import tarfile
from collections.abc import Callable, Iterator

from pytest_ckptguard.formats.base import NOT_A_FILE, NOT_FOUND, Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES
from pytest_ckptguard.formats.json_text import reversed_keys
from pytest_ckptguard.formats.nemo.container import CONFIG, WEIGHTS, Member, NemoContainer, dump_yaml, gzipped, tarred
from pytest_ckptguard.validator.files import LFS_SIGNATURE

_APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        \0\0"
_NAME_LIMIT = 100  # a longer name needs an extension of the format


def _file_rule(
    name: str,
    summary: str,
    data: Callable[[NemoContainer], bytes],
    *names: str,
    applies: Callable[[NemoContainer], object] = lambda _: True,
) -> Rule:
    def edits(stored: NemoContainer) -> Iterator[Edit]:
        if applies(stored):
            yield Edit(lambda _: {stored.file.name: data(stored)}, stored.file.name, names=names)

    return Rule(name, summary, edits)


def _members_rule(name: str, summary: str, members: Callable[[NemoContainer], list[Member]]) -> Rule:
    return _file_rule(name, summary, lambda stored: stored.compressed(tarred(members(stored))))


def _member_rule(
    name: str,
    summary: str,
    target: str,
    change: Callable[[NemoContainer, Member], Member | None],
    *os_errors: type[OSError],
) -> Rule:
    """A rule that replaces the config or the weights, or takes them out where ``change`` gives None."""

    def edits(stored: NemoContainer) -> Iterator[Edit]:
        def members() -> Iterator[Member]:
            for member in stored.members:
                new = change(stored, member) if member.name == target else member
                if new:
                    yield new

        names = (target, "config" if target == CONFIG else "weights")
        yield Edit(lambda _: stored.files_with(members()), target, names=names, os_errors=os_errors)

    return Rule(name, summary, edits)


def _data_rule(name: str, summary: str, target: str, data: Callable[[bytes], bytes]) -> Rule:
    return _member_rule(name, summary, target, lambda _, member: member.holding(data(member.data)))


def _config_rule(name: str, summary: str, text: Callable[[dict[str, object]], bytes]) -> Rule:
    return _member_rule(name, summary, CONFIG, lambda stored, member: member.holding(text(stored.config or {})))


def _as_folder(_: NemoContainer, member: Member) -> Member:
    return member.holding(b"").with_fields(type=tarfile.DIRTYPE, mode=0o755)


def _duplicate_key(config: dict[str, object]) -> bytes:
    """The right value is last, so only a check for duplicates can object."""
    whole = config or {"ckptguard": 0}
    return dump_yaml({next(iter(whole)): "ckptguard"}) + dump_yaml(whole)


def _weights_last(stored: NemoContainer) -> list[Member]:
    return sorted(stored.members, key=lambda member: member.name == WEIGHTS)


def _header_checksum(stored: NemoContainer) -> bytes:
    """Python's tarfile takes a header with a wrong checksum for the end of the archive."""
    members = [member.with_fields(mtime=0) for member in _weights_last(stored)]
    archive = bytearray(tarred(members))
    header = archive.rindex(members[-1].info.tobuf())
    archive[header + 100] ^= 1  # in the file's mode
    return stored.compressed(bytes(archive))


def _flipped_bit(stored: NemoContainer) -> bytes:
    """Stored blocks keep the stream readable, so only the checksum at its end shows the fault."""
    data = bytearray(gzipped(tarred(stored.members), level=0))
    largest = max(stored.tensors.values(), key=lambda tensor: tensor.nbytes).array().tobytes()
    position = data.find(largest[:32])
    data[position if position > 0 else -8] ^= 1
    return bytes(data)


def _other_prefix(stored: NemoContainer) -> list[Member]:
    prefix = "" if stored.member(CONFIG).info.name.startswith("./") else "./"
    return [member.with_fields(name=prefix + member.name) for member in stored.members if member.name != "."]


def _beside(stored: NemoContainer, name: str, data: bytes) -> Member:
    """A new file, named in the way of the archive's others."""
    config = stored.member(CONFIG)
    return config.holding(data).with_fields(name=config.info.name.removesuffix(CONFIG) + name)


def _more_members(stored: NemoContainer) -> list[Member]:
    long_name = "ckptguard-mod\u00e8le-" + "x" * _NAME_LIMIT
    return [_beside(stored, long_name, b"Not part of the model.\n"), *stored.members, _beside(stored, "ckptguard", b"")]


def _from_macos(stored: NemoContainer) -> list[Member]:
    """Both before and after the real files, for a loader that takes the first or the last name with such an end."""
    before, after = (_beside(stored, f"._{name}", _APPLE_DOUBLE) for name in (CONFIG, WEIGHTS))
    return [before, after, *stored.members, before, after]


def _gnu_format(stored: NemoContainer) -> bytes:
    return stored.compressed(tarred(_more_members(stored), tarfile.GNU_FORMAT))


def _pax_headers(stored: NemoContainer) -> list[Member]:
    return [member.with_fields(pax_headers={"comment": "ckptguard"}) for member in stored.members]


def _other_compression(stored: NemoContainer) -> bytes:
    archive = tarred(stored.members)
    return archive if stored.is_gzipped else gzipped(archive)


def _two_gzip_streams(stored: NemoContainer) -> bytes:
    archive = tarred(stored.members)
    return gzipped(archive[: len(archive) // 2]) + gzipped(archive[len(archive) // 2 :])


def _commented(config: dict[str, object]) -> bytes:
    text = "# ckptguard \u2581\n---\n".encode() + dump_yaml(config) + b"...\n"
    return text.replace(b"\n", b"\r\n")


HEADER_RULES = (
    _file_rule("header-checksum", "a member's header does not match its checksum", _header_checksum, WEIGHTS, "header"),
    _file_rule(
        "gzip-checksum",
        "a bit is flipped in a gzipped archive",
        _flipped_bit,
        "crc",
        "checksum",
        applies=lambda stored: stored.is_gzipped and stored.tensors,
    ),
    _member_rule("weights-absent", f"`{WEIGHTS}` is absent", WEIGHTS, lambda *_: None, *NOT_FOUND),
    _member_rule("weights-folder", f"`{WEIGHTS}` is a folder", WEIGHTS, _as_folder, *NOT_A_FILE),
    _data_rule("weights-empty", f"`{WEIGHTS}` is empty", WEIGHTS, lambda _: b""),
    _data_rule(
        "weights-cut", f"`{WEIGHTS}` was cut before it was packed", WEIGHTS, lambda data: data[: len(data) // 2]
    ),
    _data_rule("weights-lfs-pointer", f"`{WEIGHTS}` is a Git LFS pointer", WEIGHTS, lambda _: LFS_SIGNATURE + b"\n"),
    _member_rule("config-absent", f"`{CONFIG}` is absent", CONFIG, lambda *_: None, *NOT_FOUND),
    _data_rule("config-empty", f"`{CONFIG}` is empty", CONFIG, lambda _: b""),
    _config_rule("config-not-yaml", "the config ends inside a list", lambda c: dump_yaml(c) + b"ckptguard: [1,"),
    _config_rule("config-not-mapping", "the config is a list", lambda config: dump_yaml([config])),
    _config_rule("config-duplicate-key", "the config has a key twice, with the right value last", _duplicate_key),
)
VALID_RULES = (
    _file_rule("compression", "a plain archive is gzipped, or a gzipped one is plain", _other_compression),
    _file_rule("gzip-streams", "the file is two gzip streams", _two_gzip_streams, applies=lambda s: s.is_gzipped),
    _members_rule("member-order", "the members are in reverse order", lambda stored: stored.members[::-1]),
    _members_rule("member-prefix", "the members' names gain or lose `./`, with no entry for the folder", _other_prefix),
    _members_rule("more-members", "there is an empty file, and one with a long name and an accent", _more_members),
    _members_rule("macos-members", "there are the `._` files that tar adds on macOS", _from_macos),
    _members_rule("pax-headers", "each member has an extended header", _pax_headers),
    _file_rule("gnu-format", "the archive is in GNU tar's format, with a long name", _gnu_format),
    _config_rule("yaml-key-order", "the config's keys are in reverse order", lambda c: dump_yaml(reversed_keys(c))),
    _config_rule("yaml-flow-style", "the config is written with braces", lambda c: dump_yaml(c, flow_style=True)),
    _config_rule("yaml-comments", "the config has a comment in UTF-8, document markers and CRLF", _commented),
    _config_rule("yaml-unknown-key", "the config has one more key", lambda c: dump_yaml({**c, "ckptguard_note": "ok"})),
)
RULES = {"header": HEADER_RULES, "valid": VALID_RULES, "contents": CONTENTS_RULES}
