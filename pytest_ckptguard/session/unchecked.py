"""Say what the checkpoint items of a run have left unchecked, though they passed."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from pytest_ckptguard.checkpoints.items.findings import Findings
from pytest_ckptguard.session.records import ItemRecord
from pytest_ckptguard.support.results import DEFAULT_FAMILY, PartResult
from pytest_ckptguard.support.text import counted

_MAX_NAMED = 3
_NO_CASE = "none of the groups that ran has one for it"
_LAYERS_BETWEEN = "only the first and the last layer or expert were tried; --ckptguard-exhaustive damages every tensor"
_LIKE_ANOTHER = "another shard stands for it; --ckptguard-exhaustive damages each"


def part_results(records: Sequence[ItemRecord]) -> list[PartResult]:
    """List each file and state dict of each family's checkpoint, with its count of cases in one mode.

    A test that has no case for a part is left out where another test of the family has.
    """
    reasons: dict[tuple[str, str, str], str] = {}
    counts: dict[str, Counter[tuple[str, str, str]]] = {}  # by mode
    for record in records:
        findings = record.findings or Findings()
        for name, reason in findings.parts.items():
            part = (record.function_id, record.key.family, name)
            reasons[part] = reason or (_LIKE_ANOTHER if name in findings.shards else _NO_CASE)
            counts.setdefault(record.key.mode, Counter())[part] += findings.cases_by_part.get(name, 0)
    most = {part: max(count[part] for count in counts.values()) for part in reasons}
    damaged = {part[1:] for part, cases in most.items() if cases}
    return [
        PartResult(*part, most[part], None if most[part] else reason)
        for part, reason in sorted(reasons.items())
        if most[part] or part[1:] not in damaged
    ]


def weak_spots(records: Sequence[ItemRecord], not_compared: Mapping[str, Collection[str]]) -> Iterator[str]:
    """Give a sentence for each way in which the cases prove less than they seem to."""
    for reason, families in sorted(not_compared.items()):
        yield f"{_prefix(families)}the results under python and python -O were not compared: {reason}"
    said: dict[str, set[str]] = {}  # the families, by sentence
    little: dict[str, tuple[int, int]] = {}
    compared = {record.key.family for record in records if record.findings and not record.findings.why_no_reference}
    for record in records:
        findings = record.findings or Findings()
        sentences = [
            f"{name} got only the cases that need no parsing: {why}" for name, why in findings.unparsed.items()
        ]
        if findings.tensors_untried:
            sentences.append(_LAYERS_BETWEEN)
        if findings.why_no_reference and record.key.family not in compared:
            sentences.append(findings.why_no_reference)
        for sentence in (*sentences, *findings.unchecked):
            said.setdefault(sentence, set()).add(record.key.family)
        if 2 * findings.tensors_unused > findings.tensors_tried:
            little[record.key.family] = findings.tensors_unused, findings.tensors_tried
    for sentence, families in sorted(said.items()):
        yield _prefix(families) + sentence
    for family, (unused, tried) in sorted(little.items()):
        yield (
            f"{_prefix([family])}the control exercises little of the loader, which uses only {tried - unused} of the "
            f"{tried} tensors that were tried. See whether its config has every field that a published one has"
        )


def _prefix(families: Collection[str]) -> str:
    if set(families) == {DEFAULT_FAMILY}:
        return ""
    return (
        ", ".join(sorted(families)) if len(families) <= _MAX_NAMED else counted(len(families), "family", "families")
    ) + ": "
