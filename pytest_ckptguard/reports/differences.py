"""The cases whose verdict changes under ``python -O``, by source line."""

from collections import Counter
from collections.abc import Sequence

from pytest_ckptguard.reports.cases import example_of, new_gaps
from pytest_ckptguard.reports.causes import ModeDifference, mode_differences
from pytest_ckptguard.reports.rows import Row, Section, largest_first, share_known
from pytest_ckptguard.reports.text import counted, example_in_words
from pytest_ckptguard.results import CaseResult

# What the loader does with a case, worded to follow "python" or "python -O".
ACTIONS = {
    "rejected": "refuses {}",
    "vague": "refuses {} vaguely",
    "incidental": "fails on {} by chance",
    "unused": "accepts {} unread",
    "accepted": "accepts {}",
    "assert": "stops {} with an assert",
    "wrong-error": "fails on {} with another error",
    "crashed": "crashes on {}",
    "hung": "hangs on {}",
    "loaded": "loads {}",
    "loaded-unchecked": "loads {} unchecked",
    "refused": "refuses {}",
    "changed": "loads {} with another result",
}


def differences(cases: Sequence[CaseResult]) -> Section:
    grouped: dict[tuple[bool, str], list[ModeDifference]] = {}
    pairs = mode_differences(cases)
    for pair in pairs:
        known = any(case.known for case in pair) and not new_gaps(pair)
        grouped.setdefault((known, pair.normal.site or pair.optimized.site or pair.normal.subject), []).append(pair)
    rows = [_row(place, members, known) for (known, place), members in grouped.items()]
    differ = f"{counted(len(pairs), 'case')} {'differs' if len(pairs) == 1 else 'differ'} under python -O"
    places = counted(len({row.place for row in rows}), "place")
    share = share_known(sum(len(row.members) for row in rows if row.known), len(pairs))
    return Section(f"{differ}, at {places}{share}", largest_first(rows))


def _row(place: str, pairs: Sequence[ModeDifference], known: bool) -> Row:
    changes = Counter((pair.normal.verdict, pair.optimized.verdict) for pair in pairs)
    # A bad checkpoint that loads matters more than one that fails in another way, however rare it is.
    normal, optimized = max(changes, key=lambda change: (change[1] == "accepted", changes[change], change))
    alike = [pair for pair in pairs if pair.normal.verdict == normal]
    twins = [pair.optimized for pair in alike if pair.optimized.verdict == optimized]
    these = "this" if len(pairs) == 1 else _share(len(alike), len(pairs), "these")
    them = "it" if len(alike) == 1 else _share(len(twins), len(alike), "them")
    before = f"an assert stops {these}" if normal == "assert" else f"python {ACTIONS[normal].format(these)}"
    example = example_of(twins)
    text = f"{before}; python -O {ACTIONS[optimized].format(them)}"
    return Row(place, text, example_in_words(example), [pair.optimized for pair in pairs], example, known)


def _share(part: int, whole: int, pronoun: str) -> str:
    """In words and not figures, so that the terminal can list many lines under one sentence."""
    if part == whole:
        return pronoun
    return f"{'most' if 2 * part > whole else 'some'} of {pronoun}"
