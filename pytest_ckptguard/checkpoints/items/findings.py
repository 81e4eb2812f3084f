"""What is asked of a checkpoint item, what it found, and how it is to end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_ckptguard.support.results import CaseResult, Location


class CheckpointRequest(NamedTuple):
    """What the parent wants to know of a checkpoint item, beside the verdicts."""

    recorded_cases: Sequence[str] = ()  # the ids that the baseline has for it
    only_control: bool = False
    is_traced: bool = True  # that control, to find the asserts that have side effects
    only_count: bool = False  # of the cases
    # Given to workers that run the item side by side: a folder in which each notes the cases that it takes. They only
    # load. The worker that then runs the item in earnest is handed their outcomes, and judges.
    claims: Path | None = None


class Findings(NamedTuple):
    """What a checkpoint item found. The worker waits for the Conclusion."""

    cases: Sequence[CaseResult] = ()
    why_no_case: str = ""
    usage_error: str = ""  # the test is written wrongly, so nothing was judged
    case_count: int = 0  # the answer to `only_count`
    renamed: Mapping[str, str] = {}  # the present ids of the cases that the baseline spells in another way
    untested: Sequence[str] = ()  # the baseline's cases that another run may test, such as an exhaustive one
    ignored: Sequence[str] = ()  # the `ignore` patterns that matched
    chosen_by: Sequence[str] = ()  # the --ckptguard-case patterns that matched
    unmatched: Sequence[str] = ()  # the patterns of the marker's `cases` that match nothing in this group
    source: Path | None = None  # the user's valid checkpoint
    parts: Mapping[str, str] = {}  # each file and state dict, with the reason if it is left alone
    shards: Sequence[str] = ()  # the files among them that an index lists
    cases_by_part: Mapping[str, int] = {}
    unparsed: Mapping[str, str] = {}  # the files that we cannot read, with the reason
    tensors_untried: int = 0  # those that only an exhaustive run damages
    unchecked: Sequence[str] = ()  # whatever else the item could not check, each as a sentence
    why_no_reference: str = ""  # why the item's test does not compare outputs with those of transformers
    tensors_tried: int = 0
    tensors_unused: int = 0
    control_digest: bytes | None = None
    why_no_digest: str = ""
    written: Sequence[str] = ()  # the files that a load of the control wrote, beside other workers
    suspects: Sequence[Location] = ()  # asserts that may have a side effect
    fired: Sequence[Location] = ()  # this and the rest are for --ckptguard-coverage
    undeclared: Sequence[Location] = ()
    traced_files: Sequence[str] = ()

    def respelled(self, entries: Mapping[str, str]) -> dict[str, str]:
        """Return a baseline's entries under the ids that their cases have now."""
        return {self.renamed.get(case, case): verdict for case, verdict in entries.items()}


class Conclusion(NamedTuple):
    """The answer to Findings: how the checkpoint item is to end."""

    outcome: Literal["passed", "failed", "skipped", "xfailed"]
    reason: str = ""
    new_gaps: Sequence[str] = ()  # case ids
    subtests: Sequence[tuple[str, str]] = ()
