"""Have a worker run one item, and log its reports as if it had run here."""

import contextlib
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.worker import messages
from pytest_ckptguard.worker.addresses import Address, parameters_of
from pytest_ckptguard.worker.journal import Journal
from pytest_ckptguard.worker.messages import Phase
from pytest_ckptguard.worker.plain_reports import as_message, as_report, bare_report, keywords_of
from pytest_ckptguard.worker.post_mortem import Death
from pytest_ckptguard.worker.process import Died, WorkerProcess
from pytest_ckptguard.worker.remote import POLL, Remote, Unavailable

_GRACE = 2  # seconds in which pytest-timeout can end the test itself, with its own report
_OVER_MEMORY = "passed `memory-limit` and was killed"
_PHASE_WORDS = {"setup": "while it set up", "call": "during", "teardown": "while it tore down"}

# Given the load that was under way, how the worker ended and whether it hung: the load's outcome, if the item goes on.
FatalLoad = Callable[[str, Death, bool], object | None]


def log_report(item: pytest.Item, message: messages.Report | messages.Passed) -> None:
    item.ihook.pytest_runtest_logreport(report=as_report(message, item, keywords_of(item)))


def log_bare_report(item: pytest.Item, when: Phase, failure: str | None = None, duration: float = 0) -> None:
    log_report(item, as_message(bare_report(when, failure, duration), item.config))


class Errand:
    def __init__(
        self,
        item: pytest.Item,
        remote: Remote,
        seconds: float | None,
        on_fatal_load: FatalLoad,
        show_progress: Callable[[str], None],
    ) -> None:
        """``seconds`` is the time for each phase, unless the worker announces another."""
        self._item = item
        self._hooks = item.ihook
        self._keywords = keywords_of(item)
        self._remote = remote
        self._seconds = seconds
        self._on_fatal_load = on_fatal_load
        self._show_progress = show_progress
        self._advice = "; raise `timeout` in the ckptguard settings, or use pytest-timeout, if it needs longer"
        self._loads: dict[str, object] = {}
        self._load: messages.LoadBegins | None = None
        self._phase: Phase | None = "setup"  # the first that is not reported yet
        self._is_restarted = False
        self._interruption = ""
        self._began = self._deadline = 0.0

    def run(self, task: messages.Task, later: Callable[[], Iterable[messages.Task]]) -> None:
        """``later`` gives the tasks that a worker may go on to by itself."""
        while True:
            try:
                process = self._remote.begin(task, later(), self._loads)
            except Unavailable as error:
                return self._fail(f"{self._item.name} was not run: {error}")
            journal = Journal(process.scratch, process.tasks_done)
            try:
                cause = self._follow(process, journal, task.address)
            except Died:
                cause = None
                self._catch_up(journal)
            else:
                if cause is None:
                    return None
            hung = time.monotonic() > self._deadline and cause is not None
            death = self._remote.bury(cause)
            load, self._load = self._load, None
            self._loads.update(journal.outcomes())
            if load and not self._interruption and (outcome := self._on_fatal_load(load.name, death, hung)):
                self._loads[load.name] = outcome
                self._is_restarted = True
                continue
            if self._interruption:
                return self._fail(f"{self._item.name} ended {self._remote.name}: {self._interruption}")
            doing = f"while it loaded {load.name}" if load else f"{_PHASE_WORDS[self._phase or 'teardown']} the test"
            return self._fail(death.describe(self._remote.name, doing + (self._advice if hung else "")))

    def _follow(self, process: WorkerProcess, journal: Journal, address: Address) -> str | None:
        """None when the item is done; else why the worker must be killed."""
        self._restart_clock()
        next_look = self._began + POLL
        while True:
            message = process.receive(POLL)
            is_lockstep_report = not process.pause and isinstance(message, messages.Passed | messages.Report)
            if not self._interruption and (message is None or is_lockstep_report or type(message) is messages.Done):
                self._pass_output_on(process)
            if isinstance(message, messages.Done):
                self._remote.finish()
                if self._phase:
                    self._fail(f"{self._remote.name} did not run this test to its end")
                if message.is_spent:
                    self._remote.replace()
                return None
            if isinstance(message, messages.OverMemoryLimit):
                self._catch_up(journal)
                return _OVER_MEMORY
            if isinstance(message, messages.NeedParameters):
                process.send(messages.Parameters(self._pickled_parameters(address)))
            elif message is not None:
                self._handle(message)
            if message is None or time.monotonic() > next_look:
                next_look = time.monotonic() + POLL
                if cause := self._reason_to_kill(process, journal):
                    return cause

    def _handle(self, message: object) -> None:
        if isinstance(message, messages.Passed | messages.Report):
            self._log(as_report(message, self._item, self._keywords))
        elif isinstance(message, messages.TimeLimit):
            self._seconds, self._advice = (
                message.seconds + _GRACE,
                f" (Timeout of {message.seconds:g} s from pytest-timeout)",
            )
            self._restart_clock()
        elif isinstance(message, messages.Interrupted):
            self._interruption = message.reason
        elif isinstance(message, messages.Warned):
            self._warn(message)

    def _log(self, report: pytest.TestReport) -> None:
        when, passed = report.when, report.passed
        if self._is_restarted and when == "setup" and passed:
            return
        self._show_progress("")
        self._hooks.pytest_runtest_logreport(report=report)
        if not pytest_internals.is_subtest(report):
            self._phase = None if when == "teardown" else "call" if when == "setup" and passed else "teardown"
            self._restart_clock()

    def _catch_up(self, journal: Journal) -> bool:
        """Whether the worker has got on with its loads."""
        if not journal.catch_up():
            return False
        self._load = journal.load
        self._restart_clock()
        if self._load:
            self._show_progress(self._load.progress)
        return True

    def _restart_clock(self) -> None:
        seconds = self._load.seconds if self._load else self._seconds
        self._began = time.monotonic()
        self._deadline = self._began + (seconds or float("inf"))

    def _reason_to_kill(self, process: WorkerProcess, journal: Journal) -> str | None:
        if self._catch_up(journal):
            return None
        now = time.monotonic()
        if now > self._deadline:
            return f"did not finish in {self._deadline - self._began:.3g} s and was killed"
        if self._load:
            from pytest_ckptguard.worker.memory import in_use

            # Listing children is slow, and only a slow load can have started any.
            is_over = in_use(process.pid, with_children=now - self._began > 0.5) > self._load.most_memory
            if is_over and not self._catch_up(journal):  # else the memory may be the next load's
                return _OVER_MEMORY
        return None

    def _fail(self, text: str) -> None:
        self._show_progress("")
        duration = time.monotonic() - self._began if self._began else 0
        log_bare_report(self._item, self._phase or "teardown", text, duration)
        if self._phase in ("setup", "call"):
            log_bare_report(self._item, "teardown")

    def _pickled_parameters(self, address: Address) -> bytes | None:
        if Address.of(self._item).values == address.values:  # else the original test has changed them
            with contextlib.suppress(Exception):
                return pickle.dumps(parameters_of(self._item))
        return None

    def _warn(self, warned: messages.Warned) -> None:
        category = getattr(sys.modules.get(warned.category_module), warned.category_name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(warned.category_name, (Warning,), {"__module__": warned.category_module})
        message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
        self._hooks.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        )

    @staticmethod
    def _pass_output_on(process: WorkerProcess) -> None:
        """What -s, live logs and ``capsys.disabled()`` let through."""
        if text := process.new_output():
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
