"""The valid variants of FTW, and the other contents that its writer makes."""

from collections.abc import Callable, Iterator

from pytest_ckptguard.formats import index_rules
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES, EXTRA, NO_TENSORS
from pytest_ckptguard.formats.content import Link
from pytest_ckptguard.formats.ftw.container import Draft, FtwContainer
from pytest_ckptguard.formats.ftw.rules import BANK_LAYERS, Change, EditInfo, rule
from pytest_ckptguard.formats.index_rules import text_rule
from pytest_ckptguard.formats.json_text import dump
from pytest_ckptguard.validator.ftw import ALIGN, OFFSET

_DEFAULT_LIMIT = 8 << 30
_METADATA = {"ckptguard": {"note": "caf\u00e9", "floats": [0.5, -1e300], "none": None}}


def _reversed(key: str) -> Change:
    def change(draft: Draft) -> EditInfo | None:
        draft.index[key] = draft.stored.index[key][::-1]
        return EditInfo() if len(draft.index[key]) > 1 else None

    return change


def _spanning(draft: Draft) -> EditInfo | None:
    starts = {shard[OFFSET] for shard in draft.shards}
    for entry in draft.tensors:
        for inside in range(entry[OFFSET] + ALIGN, entry[OFFSET] + entry["nbytes"], ALIGN):
            if inside not in starts:
                draft.cut_also_at(inside)
                return EditInfo(entry["name"])
    return None


def _one_shard(draft: Draft) -> EditInfo | None:
    if len(draft.shards) == 1:
        return None
    draft.index["shard_limit"] = max(draft.total, draft.index["shard_limit"])
    draft.cut([0])
    return EditInfo()


def _linked_shard(draft: Draft) -> EditInfo:
    shard, elsewhere = draft.shards[-1], "../ckptguard-blob"
    draft.files |= {shard["file"]: Link(elsewhere), elsewhere: draft.content(shard)}
    return EditInfo(shard["file"])


def _default_limit(draft: Draft) -> EditInfo | None:
    if draft.index["shard_limit"] >= _DEFAULT_LIMIT:
        return None
    draft.index["shard_limit"] = _DEFAULT_LIMIT
    return EditInfo()


def _as_written_by_default(draft: Draft) -> EditInfo:
    draft.index["shard_limit"] = max(_DEFAULT_LIMIT, draft.total)
    draft.cut([0])
    return EditInfo()


def _other_kind(draft: Draft) -> EditInfo:
    draft.add_tensor(EXTRA, [3], kind="ckptguard_kind")
    return EditInfo()


def _bank(per_layer: bool) -> Change:
    def change(draft: Draft) -> EditInfo | None:
        if any(entry["kind"] == "experts_bank" or entry["name"].startswith("gate_up") for entry in draft.tensors):
            return None
        draft.index[BANK_LAYERS] = 2
        rows = {"gate_up#L00000": 2, "gate_up#L00001": 2} if per_layer else {"gate_up": 4}
        for name, count in rows.items():
            draft.add_tensor(name, [count, 3], kind="experts_bank")
        return EditInfo()

    return change


def _order_rule(name: str, summary: str, order: Callable[[list[str], list[str]], list[str]]) -> Rule:
    """``order`` gets the names of the tensors that have data, and of those that have none."""

    def edits(stored: FtwContainer) -> Iterator[Edit]:
        filled = [name for name, tensor in stored.tensors.items() if tensor.nbytes]
        names = order(filled, [name for name, tensor in stored.tensors.items() if not tensor.nbytes])
        if names not in ([], list(stored.tensors)):
            yield Edit(lambda _: stored.encode({name: stored.tensors[name] for name in names}, None), stored.file.name)

    return Rule(name, summary, edits)


def _empty_rule(place: str, position: slice) -> Rule:
    def order(filled: list[str], empty: list[str]) -> list[str]:
        return filled[position] + empty + filled[len(filled[position]) :] if empty else []

    return _order_rule(f"empty-{place}", f"the empty tensors come {place}", order)


VALID_RULES = (
    *index_rules.VALID_RULES,
    text_rule("index-metadata", "the index has more metadata, with floats", lambda index: dump(index | _METADATA)),
    rule("shard-order", "the shards are listed in reverse order", _reversed("shards")),
    rule("tensor-order", "the tensors are listed in reverse order", _reversed("tensors")),
    rule("spanning-tensor", "a tensor spans one more shard", _spanning),
    rule("one-shard", "the whole stream is one shard", _one_shard),
    rule("linked-shard", "a shard is a link to a file elsewhere", _linked_shard),
    _order_rule("data-order", "the tensors' data is in reverse order", lambda filled, empty: filled[::-1] + empty),
    _empty_rule("first", slice(0)),
    _empty_rule("second", slice(1)),
    _empty_rule("last", slice(None)),
    rule("large-limit", "`shard_limit` is 8 GiB, the writer's default", _default_limit),
)
CONTENTS = (
    *CONTENTS_RULES,
    NO_TENSORS,
    rule("default-limit", "there is one shard, under the writer's default `shard_limit`", _as_written_by_default),
    rule("other-kind", "a tensor has a `kind` of the caller's own", _other_kind),
    rule("flat-bank", "an expert bank holds the rows of all layers", _bank(per_layer=False)),
    rule("bank-per-layer", "an expert bank is stored per layer, as `gate_up#L00000`", _bank(per_layer=True)),
)
