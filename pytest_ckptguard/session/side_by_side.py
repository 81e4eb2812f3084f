"""Make the loads of ``ckptguard run`` in several workers at once.

Before an item runs in earnest, all workers run it side by side, each in its own mode. A worker loads the cases that no
other of its mode has taken. The outcomes are then handed to the worker that runs the item, which judges them while the
others wait. It makes the loads that it is not handed, so a crash or a hang is repeated alone before it counts.
"""

import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest
from pytest_ckptguard.checkpoints.items.item_spec import mode_of, spec_of
from pytest_ckptguard.session.progress import RunProgress
from pytest_ckptguard.session.task_run import TaskRun
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.workers.parent.controller import WorkerController
from pytest_ckptguard.workers.protocol.addresses import Address
from pytest_ckptguard.workers.protocol.messages import Task

_CONTROL_ONLY = CheckpointRequest(only_control=True, is_traced=False)
_LOADS_TO_OVERLAP = 8  # of other workers, which the controls amid their cases must meet
_MOST_REPEATS = 30
_OS_ERROR = re.compile(r"\[(Errno|WinError) \d+\]|\(os error \d+\)|No such file")


class _Job(NamedTuple):
    """What one worker is to do with one item."""

    task_run: TaskRun
    request: CheckpointRequest
    amid: Sequence[TaskRun] = ()  # it is repeated until these have made enough loads meanwhile


class Interference(Exception):
    """Loads that run side by side disturb each other. The message says what showed it."""


class SideBySide:
    """The workers of a run that has one test and one family, and the outcomes that they have found together."""

    def __init__(
        self,
        run: RunConfig,
        items: Sequence[pytest.Item],
        workers: Mapping[str, WorkerController],
        new_worker: Callable[[str], WorkerController],
        scratch: Path,
        seconds: float,
    ) -> None:
        """``workers`` are those that run the items, by mode. Further ones are started, up to the run's jobs."""
        self.progress = RunProgress(run.config)
        self._run = run
        self._seconds = seconds
        self._items = {mode: {_group(item): item for item in items if mode_of(item) == mode} for mode in workers}
        self._teams = {mode: [worker] for mode, worker in workers.items()}
        self._first_worker = next(iter(workers.values()))
        self._outcomes: dict[str, dict[str, Outcome]] = {mode: {} for mode in workers}
        self._scratch = scratch
        self._to_share = set(map(_group, items))
        self._is_counted = False
        self._is_steady: bool | None = None  # two loads of the control agree; None until that is tried
        self.is_on = run.jobs > 1
        for mode in itertools.islice(itertools.cycle(workers), max(run.jobs - len(workers), 0)):
            self._teams[mode].append(new_worker(mode))
            self._teams[mode][-1].start()

    def loads_for(self, item: pytest.Item) -> Mapping[str, Outcome]:
        """Load the cases of the item's group in every mode, unless that is done, and return its mode's outcomes."""
        group = _group(item)
        try:
            if self.is_on and self._is_steady is None:
                self._try_controls(group)
            if self.is_on and group in self._to_share:
                self._share(group)
        except Interference as sign:
            self._go_on_alone(sign, item)
        if not self._is_counted:
            self._run_all([self._counting_jobs(None)])
        return self._outcomes[mode_of(item)]

    def abandon(self) -> None:
        """Stop the workers that were started here, since the run has been cut short."""
        for worker in itertools.chain(*self._teams.values()):
            worker.interrupt()  # all first, so that they wind down together
        for worker in self._helpers():
            worker.abandon()

    def _helpers(self) -> Iterator[WorkerController]:
        return (worker for team in self._teams.values() for worker in team[1:])

    def _job(self, worker: WorkerController, item: pytest.Item, request: CheckpointRequest) -> _Job:
        return _Job(TaskRun(item, worker, self._seconds, self._run, self.progress), request)

    def _for_all(self, group: str, request: CheckpointRequest, with_claims: bool) -> list[list[_Job]]:
        """Give every worker the same job. With claims, those of one mode share its cases."""
        queues = []
        for mode, team in self._teams.items():
            claims = Path(tempfile.mkdtemp(dir=self._scratch)) if with_claims else None
            queues += [
                [self._job(worker, self._items[mode][group], request._replace(claims=claims))] for worker in team
            ]
        return queues

    def _counting_jobs(self, claims: Path | None) -> list[_Job]:
        """Have the first worker count each group's cases, from which the time left is known."""
        self._is_counted = True
        request = CheckpointRequest(only_count=True, claims=claims)
        return [self._job(self._first_worker, item, request) for item in next(iter(self._items.values())).values()]

    def _try_controls(self, group: str) -> None:
        """Have each worker import the loader and load the control. Then have all load it at the same moment."""
        queues = self._for_all(group, _CONTROL_ONLY, with_claims=False)
        try:
            self._run_all(queues)
        except Interference:
            if not self._fails_alone_too([queue[0].task_run for queue in queues]):
                raise
            self.is_on, self._is_counted = False, True  # the items will say why
            return
        runs = self._run_all(self._for_all(group, _CONTROL_ONLY, with_claims=True))
        written = Counter(path for each in runs if each.findings for path in each.findings.written)
        shared = [path for path, workers in written.items() if workers > 1 and not path.endswith(".lock")]
        if shared:
            raise Interference(f"every load writes {printable(shared[0])}")

    def _fails_alone_too(self, runs: Sequence[TaskRun]) -> bool:
        """Tell whether the loader raises the same error for the control in every worker, and in one alone."""
        controls = [each.loads.get(CONTROL) for each in runs]
        if not all(control and control.errors and not _is_out_of_memory(control) for control in controls):
            return False
        again = self._job(self._first_worker, runs[0].item, _CONTROL_ONLY)
        self._work_through([again])
        return len(set(map(_failure_of_control, [*runs, again.task_run]))) == 1

    def _share(self, group: str) -> None:
        self._to_share.remove(group)
        queues = self._for_all(group, CheckpointRequest(), with_claims=True)
        shares = [queue[0].task_run for queue in queues]
        if not self._is_counted:
            # Controls amid the others' cases show a loader that passes each checkpoint through one fixed path.
            counts = self._counting_jobs(queues[0][0].request.claims)
            request = _CONTROL_ONLY._replace(claims=counts[0].request.claims)
            control = self._job(self._first_worker, shares[0].item, request)._replace(amid=shares[1:])
            queues[0][:0] = [counts[0], control, *counts[1:]]
        runs = self._run_all(queues)
        if all(
            share.findings and not share.findings.usage_error for share in shares
        ):  # else the item cannot run, and will say why
            for each in runs:
                self._outcomes[mode_of(each.item)] |= _sure_outcomes(each)
            for share in shares:
                self.progress.finish(share.item)
        if not self._to_share:
            for worker in self._helpers():
                worker.dismiss()

    def _run_all(self, queues: Sequence[Sequence[_Job]]) -> list[TaskRun]:
        """Give each worker its jobs, and wait for all. Raise Interference at any sign of it."""
        runs = [job.task_run for queue in queues for job in queue]
        with ThreadPoolExecutor(len(queues)) as threads:
            try:
                futures = [threads.submit(self._work_through, queue) for queue in queues]
                while wait(futures, timeout=0.2).not_done:  # on Windows, Ctrl-C does not end an endless wait
                    pass
            finally:
                for each in runs:
                    each.is_cancelled = True
        for future in futures:
            future.result()
        if self.is_on:
            self._look_for_interference(runs)
        return runs

    def _work_through(self, queue: Sequence[_Job]) -> None:
        counts: dict[str, int] = {}
        last_count = next((job for job in reversed(queue) if job.request.only_count), None)
        for job in queue:
            task_run, item = job.task_run, job.task_run.item
            self._do(job)
            if task_run.is_cancelled or _failure_of_control(task_run):
                return
            counts[_group(item)] = task_run.findings.case_count if task_run.findings else 0
            if job is last_count:
                items = (each for by_group in self._items.values() for each in by_group.values())
                self.progress.expect({each: counts.get(_group(each), 0) for each in items})

    def _do(self, job: _Job) -> None:
        task_run, item = job.task_run, job.task_run.item
        enough = sum(len(other.loads) for other in job.amid) + _LOADS_TO_OVERLAP
        for _ in range(_MOST_REPEATS):
            task_run.run(Task(Address.of(item), item.location, None, job.request), self._outcomes[mode_of(item)])
            is_disturbed = _failure_of_control(task_run) or not task_run.findings or task_run.findings.why_no_digest
            is_busy = any(not (other.findings or other.failure) for other in job.amid)
            if is_disturbed or not is_busy or sum(len(other.loads) for other in job.amid) >= enough:
                return

    def _look_for_interference(self, runs: Sequence[TaskRun]) -> None:
        endings: dict[tuple[str, str], object] = {}
        for each in runs:
            failure = _failure_of_control(each)
            if failure:
                raise Interference(f"{CONTROL} did not load ({failure})")
            for name, outcome in _sure_outcomes(each).items():
                ending = outcome.ending, outcome.comparison.is_same, [error.name for error in outcome.errors]
                if endings.setdefault((mode_of(each.item), name), ending) != ending:
                    raise Interference(f"two loads of one checkpoint ended differently ({name})")
        is_steady = not any(each.findings and each.findings.why_no_digest for each in runs)
        if self._is_steady is None:
            self._is_steady = is_steady
        if self._is_steady and not is_steady:
            raise Interference(f"{CONTROL} loaded with differing results")

    def _go_on_alone(self, sign: Interference, item: pytest.Item) -> None:
        """Forget what has not been reported, and end every worker, since any may hold what the loader needs."""
        self.progress.say(f"with {self._run.jobs} workers side by side, {sign}, so the run goes on with one job")
        for worker in itertools.chain(*self._teams.values()):
            worker.replace()
        self.is_on = self._is_counted = False
        for mode, outcomes in self._outcomes.items():
            outcomes.clear()
            self.progress.start_again([item] if mode == mode_of(item) else self._items[mode].values())


def _group(item: pytest.Item) -> str:
    spec = spec_of(item)
    return spec.group if spec else ""


def _failure_of_control(task_run: TaskRun) -> str:
    control = task_run.loads.get(CONTROL)
    failure = task_run.failure or (control.in_words() if control and not control.returned else "")
    return failure.partition("\n")[0][:200]


def _sure_outcomes(task_run: TaskRun) -> dict[str, Outcome]:
    """Return the outcomes that would have been the same alone. Other workers may have taken time, memory or a file."""
    unsure = {name for name, outcome in task_run.loads.items() if _may_be_disturbed(outcome)}
    sure = {name: outcome for name, outcome in task_run.loads.items() if name not in unsure}
    if all(name.startswith(f"{_group(task_run.item)}/") for name in unsure):
        return sure
    # A load that was no case may have been the control with which the results were to be compared.
    return {name: outcome for name, outcome in sure.items() if not outcome.returned}


def _is_out_of_memory(outcome: Outcome) -> bool:
    return any(each.is_out_of_memory or "out of memory" in each.message.lower() for each in outcome.errors)


def _may_be_disturbed(outcome: Outcome) -> bool:
    is_elsewhere = any(_OS_ERROR.search(each.message) and "<case>" not in each.message for each in outcome.errors)
    return _is_out_of_memory(outcome) or is_elsewhere or outcome.ending not in ("returned", "raised")
