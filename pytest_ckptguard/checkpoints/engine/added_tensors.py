"""Judge the options that add tensors, for a test that returns what was loaded and no output."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

from pytest_ckptguard.checkpoints.engine.digest import Digest
from pytest_ckptguard.checkpoints.engine.judge import Evidence, Judgement, judge
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.runner import JudgedCase
from pytest_ckptguard.checkpoints.faults.case import Case, MustCompute
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.formats.tensor import Array, Tensor
from pytest_ckptguard.support.verdicts import Verdict


def judge_added_tensors(loads: Loads, cases: Sequence[Case], control: Digest) -> list[JudgedCase]:
    """Load each option, and then again with other values in each role that it adds. ``control`` is the family's."""
    judged = []
    for case in cases:
        if loads.monitor.takes(case.id):
            outcome, result = loads.control(case.id, case.write)
            why = control.why_unread or result.why_unread
            if not outcome.returned:
                judgement = judge(case, outcome, Evidence())
            else:
                judgement = Judgement(Verdict.LOADED_UNCHECKED, detail=why) if why else _on_use(loads, case, result)
            loads.monitor.judged(case, judgement.verdict)
            judged.append(JudgedCase(case, outcome, judgement))
    return judged


def _on_use(loads: Loads, case: Case, result: Digest) -> Judgement:
    expected = cast("MustCompute", case.expected)
    tensors = expected.sibling.tensors

    def has_no_effect(names: Sequence[str]) -> bool:
        changed = {name: changed_tensor(Tensor.of(tensors[name])).array() for name in names}
        name = f"{case.id}, with other values in {len(names)} tensors from {names[0]}"
        write = partial(expected.write, expected.sibling.with_values(changed))
        return bool(loads.once(name, write, None, result).comparison.is_same)

    idle = [names for names in expected.sibling.added if has_no_effect(names)]
    if not idle:
        return Judgement(Verdict.LOADED, detail="the added tensors are read, and no output was compared")
    added = {name for names in expected.sibling.added for name in names}
    # A result may leave out a whole part of the model, and then says nothing of what is added there.
    unused = [names[0] for names in idle if not has_no_effect(_neighbours(names[0], tensors, added))]
    if not unused:
        return Judgement(Verdict.LOADED_UNCHECKED, detail="the result does not show the part that the option adds to")
    return Judgement(Verdict.UNUSED, detail=f"the result does not depend on {', '.join(unused)}, which the option adds")


def _neighbours(name: str, tensors: Mapping[str, Array], added: set[str]) -> list[str]:
    """Return the model's usual tensors that lie in the innermost module which also holds this one."""
    usual = [other for other in tensors if other not in added]
    while "." in name:
        name = name.rpartition(".")[0]
        inside = [other for other in usual if other.startswith(f"{name}.")]
        if inside:
            return inside
    return usual
