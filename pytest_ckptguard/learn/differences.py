"""Compare the tensors of two samples."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_ckptguard.checkpoints.builders.samples import Sample


class Subject(NamedTuple):
    """Something that a field may change."""

    kind: str  # "presence", "shape", "count" or "ties"
    name: str = ""  # a role, or a numbered list
    axis: int = 0


def are_equal(one: Sample, other: Sample) -> bool:
    return one.roles == other.roles and one.ties == other.ties


def shapes_agree(one: Sample, other: Sample) -> bool:
    """Whether the tensors that both models have are of the same shapes."""
    return not any(subject.kind == "shape" for subject in differences(one, other))


def differences(before: Sample, after: Sample) -> Iterator[Subject]:
    """All that is not the same in both."""
    if before.ties != after.ties:
        yield Subject("ties")
    for role in before.roles.keys() | after.roles.keys():
        old, new = before.roles.get(role, {}), after.roles.get(role, {})
        if old.keys() != new.keys():
            yield Subject("presence", role)
        for shapes in {(old[numbers], new[numbers]) for numbers in old.keys() & new.keys()}:
            axes = range(max(map(len, shapes)))
            yield from (Subject("shape", role, n) for n in axes if shapes[0][n : n + 1] != shapes[1][n : n + 1])
    for stack in before.counts.keys() & after.counts.keys():
        lengths = before.counts[stack], after.counts[stack]
        if any(lengths[0][outer] != lengths[1][outer] for outer in lengths[0].keys() & lengths[1].keys()):
            yield Subject("count", stack)
