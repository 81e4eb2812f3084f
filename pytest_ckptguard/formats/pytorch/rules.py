"""The faults and valid variants of PyTorch's zip checkpoint."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.formats.archive import NO_DIRECTORY, Member, members_edit, replaced
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES, NO_TENSORS
from pytest_ckptguard.formats.content import read_all, spooled
from pytest_ckptguard.formats.pytorch.container import PICKLE, PyTorchContainer

# A whole number of elements of any type, so that a reader which counts elements sees the fault too.
_ELEMENT = 16
_TRAINED_DTYPES = ("float16", "bfloat16", "float32", "float64")

Pick = Callable[[PyTorchContainer], Member | None]


def _named(*names: str) -> Pick:
    return lambda stored: next(filter(None, (stored.members.get(f"{stored.top}/{name}") for name in names)), None)


def _storage(stored: PyTorchContainer) -> Member | None:
    storages = (member for name, member in stored.members.items() if name.startswith(f"{stored.top}/data/"))
    return next((member for member in storages if member.size > _ELEMENT), None)


def _member_rule(name: str, summary: str, pick: Pick, change: Callable[[Member], Member | None], *names: str) -> Rule:
    def edits(stored: PyTorchContainer) -> Iterator[Edit]:
        if old := pick(stored):
            inner, new = old.name.partition("/")[2], change(old)
            yield members_edit(
                stored, replaced(stored, old.name, *([new] if new else [])), inner, inner, stored.file.name, *names
            )

    return Rule(name, summary, edits)


def _saved_edit(stored: PyTorchContainer, root: Callable[[], Any], target: str, *names: str) -> Edit:
    return Edit(lambda _: {stored.file.name: stored.saved(root())}, target, names=names)


def _root_list(stored: PyTorchContainer) -> Iterator[Edit]:
    if isinstance(stored.root, dict):
        file = stored.file.name
        yield _saved_edit(stored, lambda: list(stored.root.values()), file, file, "dict", "mapping", "list")


def _unaligned(stored: PyTorchContainer) -> list[Member]:
    """The members for an archive that is written again. `.format_version` would promise torch's own alignment."""
    return [member for name, member in stored.members.items() if name != f"{stored.top}/.format_version"]


def _no_byteorder(stored: PyTorchContainer) -> Iterator[Edit]:
    """Without the record a reader assumes little-endian, so only that one may go."""
    record = _byteorder(stored)
    if record and record.size == len("little"):
        yield members_edit(stored, [member for member in _unaligned(stored) if member is not record], "byteorder")


def _deflated(stored: PyTorchContainer) -> Iterator[Edit]:
    yield members_edit(stored, [member._replace(is_deflated=True) for member in _unaligned(stored)])


def _saved_on_gpu(stored: PyTorchContainer) -> Iterator[Edit]:
    def on_gpu(member: Member) -> Member:
        data = read_all(member.content())
        return member.holding(data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0"))

    # In a file with more than tensors, the same string could be a setting.
    if stored.shardable:
        members = [on_gpu(member) if member is _pickle(stored) else member for member in _unaligned(stored)]
        yield members_edit(stored, members)


def _saving_rule(name: str, summary: str, **options: Any) -> Rule:
    def edits(stored: PyTorchContainer) -> Iterator[Edit]:
        save = partial(stored.torch.save, stored.root, **options)
        yield Edit(lambda _: {stored.file.name: spooled(save)}, stored.file.name)

    return Rule(name, summary, edits)


def _other_mapping(stored: PyTorchContainer) -> Iterator[Edit]:
    def root() -> Any:
        if isinstance(stored.root, OrderedDict):
            return dict(stored.root)
        state = OrderedDict(stored.root)
        vars(state)["_metadata"] = OrderedDict({"": {"version": 1}})
        return state

    # A module reads the version of its state from `_metadata`, so only one that says nothing may go.
    versions = getattr(stored.root, "_metadata", {}).values()
    if stored.shardable and all(version == {"version": 1} for version in versions):
        detail = "it is a dict" if isinstance(stored.root, OrderedDict) else "it is an OrderedDict"
        yield _saved_edit(stored, root, stored.file.name)._replace(detail=detail)


def _parameters(stored: PyTorchContainer) -> Iterator[Edit]:
    names = _trained(stored)
    if names:
        parameter = stored.torch.nn.Parameter
        yield _saved_edit(
            stored, lambda: stored.root_with({name: parameter(stored.loaded(name)) for name in names}), stored.file.name
        )


def _with_attributes(stored: PyTorchContainer) -> Iterator[Edit]:
    """Libraries mark tensors, and torch then pickles each through another function."""

    def marked(name: str) -> Any:
        loaded = stored.loaded(name)
        value = _like(loaded, loaded)
        value.ckptguard = True
        return value

    names = _trained(stored)
    if names:
        yield _saved_edit(stored, lambda: stored.root_with({name: marked(name) for name in names}), stored.file.name)


def _renamed_top(stored: PyTorchContainer) -> Iterator[Edit]:
    members = _unaligned(stored)
    yield members_edit(stored, [each._replace(name=f"ckptguard/{each.name.partition('/')[2]}") for each in members])


def _rezipped(stored: PyTorchContainer) -> Iterator[Edit]:
    yield members_edit(stored, _unaligned(stored))


def _untied(stored: PyTorchContainer) -> list[str]:
    """The tensors with data and a storage of their own: to store one differently unties nothing."""
    sharing: dict[int, list[str]] = {}
    for name, tensor in stored.tensors.items():
        if tensor.nbytes:
            sharing.setdefault(stored.loaded(name).untyped_storage().data_ptr(), []).append(name)
    return [names[0] for names in sharing.values() if len(names) == 1]


def _like(old: Any, value: Any) -> Any:
    """A parameter stays one."""
    value = value.detach().requires_grad_(old.requires_grad)
    return value if type(old) is type(value) else type(old)(value, old.requires_grad)


def _shared_storage(stored: PyTorchContainer) -> Iterator[Edit]:
    def root() -> Any:
        old = [stored.loaded(name) for name in pair]
        views = stored.torch.cat([each.detach().reshape(-1) for each in old]).split([each.numel() for each in old])
        return stored.root_with(
            {name: _like(each, view.view(each.shape)) for name, each, view in zip(pair, old, views, strict=True)}
        )

    by_type: dict[str, list[str]] = {}
    for name in _untied(stored):
        by_type.setdefault(stored.tensors[name].type_name, []).append(name)
    pair = max(by_type.values(), key=len, default=[])[-2:]
    if len(pair) == 2:
        yield _saved_edit(stored, root, pair[-1])


def _not_contiguous(stored: PyTorchContainer) -> Iterator[Edit]:
    matrices = [name for name in _untied(stored) if sum(size > 1 for size in stored.tensors[name].shape[-2:]) == 2]
    if matrices:
        name, old = matrices[-1], stored.loaded(matrices[-1])
        yield _saved_edit(stored, lambda: stored.root_with({name: _like(old, old.mT.contiguous().mT)}), name)


def _strided(stored: PyTorchContainer) -> Iterator[Edit]:
    def root(name: str) -> Any:
        old = stored.loaded(name)
        storage = old.detach().new_zeros((*old.shape[:-1], 2 * old.shape[-1] + 1))
        return stored.root_with({name: _like(old, storage[..., 1::2].copy_(old.detach()))})

    for name in [name for name in _trained(stored) if stored.tensors[name].shape][-1:]:
        yield _saved_edit(stored, partial(root, name), name)


def _trained(stored: PyTorchContainer) -> list[str]:
    return [name for name in _untied(stored) if stored.tensors[name].type_name in _TRAINED_DTYPES]


_version, _byteorder, _pickle = _named(".data/version", "version"), _named("byteorder"), _named(PICKLE)
HEADER_RULES = (
    NO_DIRECTORY,
    _member_rule("pickle-absent", "`data.pkl` is absent", _pickle, lambda _: None),
    _member_rule("pickle-cut", "`data.pkl` is cut", _pickle, lambda member: member.cut_to(member.size // 2), "pickle"),
    _member_rule("version-absent", "`version` is absent", _version, lambda _: None, "version"),
    _member_rule("version-too-new", "`version` is 999", _version, lambda member: member.holding(b"999\n"), "version"),
    _member_rule("byteorder-unknown", "`byteorder` is unknown", _byteorder, lambda m: m.holding(b"middle"), "middle"),
    _member_rule("storage-absent", "a storage is absent", _storage, lambda _: None, "storage"),
    _member_rule("storage-short", "a storage is too short", _storage, lambda m: m.cut_to(m.size - _ELEMENT), "storage"),
    _member_rule(
        "storage-long", "a storage is too long", _storage, lambda m: m.followed_by(bytes(_ELEMENT)), "storage"
    ),
    Rule("root-list", "what was saved is a list, not a mapping", _root_list),
)
VALID_RULES = (
    Rule("rezipped", "the archive is written again with no alignment", _rezipped),
    Rule("no-byteorder", "`byteorder` is absent, as in older files", _no_byteorder),
    Rule("top-folder", "the archive's top folder has another name", _renamed_top),
    Rule("shared-storage", "two tensors are views of one storage", _shared_storage),
    Rule("not-contiguous", "a tensor is stored by column", _not_contiguous),
    Rule("strided", "a tensor is every second value of a larger storage", _strided),
)
FORM_RULES = (
    Rule("deflated", "the archive is deflated", _deflated).by("anyone who unpacks the archive and zips it again"),
    Rule("saved-on-gpu", "the storages are marked as a GPU's", _saved_on_gpu).by(
        "`torch.save` of a model that is on a GPU"
    ),
    _saving_rule(
        "before-zip", "the file is in the format from before PyTorch 1.6", _use_new_zipfile_serialization=False
    ).by("PyTorch before 1.6, and so many early models"),
    _saving_rule("pickle-protocol-4", "the pickle is of protocol 4", pickle_protocol=4).by(
        "`torch.save` with `pickle_protocol=4`"
    ),
    Rule("other-mapping", "a `dict` is a module's `OrderedDict`, or the reverse", _other_mapping).by(
        "`state_dict()`, which gives an `OrderedDict`, and scripts that rebuild it as a `dict`"
    ),
    Rule("parameters", "the tensors are parameters that require gradients", _parameters).by(
        "scripts that save `named_parameters()`, or a state dict with `keep_vars=True`"
    ),
    Rule("attributes", "the tensors have a Python attribute", _with_attributes).by(
        "training frameworks that mark tensors, as those for tensor parallelism do"
    ),
)


def _for_state_dicts(rule: Rule) -> Rule:
    return rule._replace(edits=lambda stored: rule.edits(stored) if stored.shardable else ())


RULES = {
    "header": HEADER_RULES,
    "valid": VALID_RULES,
    "forms": FORM_RULES,
    "contents": tuple(map(_for_state_dicts, (*CONTENTS_RULES, NO_TENSORS))),
}
