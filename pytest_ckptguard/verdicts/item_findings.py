"""What one checkpoint item found, and how that stands against the baseline."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_ckptguard.results import CaseResult, Location


class ItemFindings(NamedTuple):
    cases: Sequence[CaseResult] = ()
    added: Mapping[str, str] = {}  # the gaps that the baseline lacks: case id -> verdict
    fixed: Sequence[str] = ()  # the baseline's cases that are no such gap any more
    ignored: Sequence[str] = ()  # the `ignore` patterns that matched
    chosen_by: Sequence[str] = ()  # the --ckptguard-case patterns that matched
    fired: Sequence[Location] = ()
    undeclared: Sequence[Location] = ()

    def to_text(self) -> str:
        """As ASCII, which crosses any process boundary whatever a tensor is called."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str, test: str) -> "ItemFindings":
        """``test`` is the node id in this process; a worker's may differ."""
        cases, added, fixed, ignored, chosen_by, fired, undeclared = json.loads(text)
        places = ([Location(*place) for place in group] for group in (fired, undeclared))
        return cls([CaseResult(test, *case[1:]) for case in cases], added, fixed, ignored, chosen_by, *places)

    def tally(self) -> str:
        counts = Counter(case.verdict for case in self.cases if case.gap and not case.known)
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def against_baseline(cases: Sequence[CaseResult], known: Mapping[str, str], is_whole: bool) -> ItemFindings:
    """``is_whole`` says that no case was filtered out, so that an entry with no case is stale."""
    # `unused` stands under the id of a tensor's first case, which a filter may have left out.
    unused = set() if is_whole else {_target(case) for case, verdict in known.items() if verdict == "unused"}
    marked = []
    for case in cases:
        is_known = known.get(case.case) == case.verdict or (case.verdict == "unused" and _target(case.case) in unused)
        marked.append(case._replace(known=case.gap and is_known))
    by_id = {case.case: case for case in marked}

    def is_fixed(case_id: str) -> bool:
        case = by_id.get(case_id)
        return is_whole if case is None else not case.gap and case.verdict != "skipped"

    added = {case.case: case.verdict for case in marked if case.gap and not case.known}
    return ItemFindings(marked, added, sorted(filter(is_fixed, known)))


def _target(case_id: str) -> str:
    return case_id.partition(":")[2]
