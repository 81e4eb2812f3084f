"""The worker's loop: it collects some files, then runs the items that it is sent and returns their reports."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import loads  # by name, since a test may patch the module
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Conclusion, Findings
from pytest_ckptguard.optimized.doubts import WATCH, DoubtfulAsserts
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.line_coverage import WorkerMeasurement
from pytest_ckptguard.support.pytest_internals import parameters_of
from pytest_ckptguard.workers.child import options
from pytest_ckptguard.workers.child.channel import Channel
from pytest_ckptguard.workers.child.item_index import ItemIndex
from pytest_ckptguard.workers.protocol import messages
from pytest_ckptguard.workers.protocol.addresses import Address
from pytest_ckptguard.workers.protocol.reports import as_message, bare_report

if TYPE_CHECKING:
    from pytest_ckptguard.checkpoints.engine.loads import LoadMonitor


class WorkerSession:
    """The plugin that makes a pytest session a worker, and the supervisor of the checkpoint items that run in it."""

    __name__ = "ckptguard-worker"  # pluggy registers it under this, and the plugin looks it up

    def __init__(
        self, start: messages.Start, channel: Channel, measurement: WorkerMeasurement | None, doubts: DoubtfulAsserts
    ) -> None:
        self.mode = start.mode
        self.scratch = start.scratch
        self._channel = channel
        self._start = start
        self._measurement = measurement
        self._doubts = doubts
        self._tasks_done = 0
        self._earlier_loads: Mapping[str, Outcome] = {}
        self._request = CheckpointRequest()
        self._items: list[pytest.Item] = []
        self._uncollected: dict[str, pytest.CollectReport] = {}
        self._is_muted = False

    @contextmanager
    def monitor(self, settings: Settings) -> Iterator["LoadMonitor"]:
        from pytest_ckptguard.workers.child.limits import LimitMonitor

        with open(self.scratch / messages.JOURNAL.format(task_number=self._tasks_done), "ab") as journal:
            yield LimitMonitor(settings, journal, self._earlier_loads, self._channel, self._request.claims)

    def request_for(self, item: pytest.Item) -> CheckpointRequest:
        return self._request

    def conclude(self, item: pytest.Item, findings: Findings) -> Conclusion:
        answer = self._channel.ask(findings)
        if not isinstance(answer, Conclusion):
            pytest.exit("pytest's own process has gone")
        return answer

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        options.adjust_early(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = self._config = yield
        options.adjust(config.option, self.scratch)
        vars(config.option).update(self._start.options)
        if self._start.xdist_input is not None:  # fixtures choose ports and databases by it
            pytest_internals.pose_as_xdist_worker(config, self._start.xdist_input)
        return config

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        _dump_stacks_into(self.scratch)
        pytest_internals.capture_into(self._config, *(self.scratch / name for name in messages.CAPTURED))
        self._mute_reporting()
        session.perform_collect(list(self._start.files))
        gc.enable()
        return True

    def pytest_plugin_registered(self) -> None:
        if self._is_muted:
            self._mute_reporting()  # a conftest that collection has just found

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if isinstance(collector, pytest.File | pytest.Directory):
            self._channel.send(messages.Collecting(str(collector.path)))
        report = yield
        if not report.passed:
            self._uncollected[str(collector.path)] = report
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)  # here, before any plugin can deselect it

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        index = ItemIndex(self._items)
        self._channel.send(messages.Ready())
        while isinstance(run := self._channel.receive(), messages.RunTasks):
            self._earlier_loads = run.earlier_loads
            for task in run.tasks:
                self._run(session, index, task)
                self._earlier_loads = {}
                self._tasks_done += 1
                if self._measurement:
                    self._measurement.save()
                is_spent = pytest_internals.capture_is_broken(self._config)
                self._channel.send(messages.Done(is_spent))
                if is_spent:
                    break
        self._tear_down(session, None, only_if_failed=True)
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        self._channel.send(messages.TimeLimit(settings.timeout))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._doubts.holds_back(report):
            self._channel.send(as_message(report, self._config))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and not WATCH.evaluates_all:  # the parent has had the others itself
            category, place = warning_message.category, (warning_message.filename, warning_message.lineno)
            self._channel.send(
                messages.Warned(str(warning_message.message), category.__module__, category.__name__, *place)
            )

    def _mute_reporting(self) -> None:
        self._is_muted = True
        pytest_internals.mute_hooks(self._config, options.REPORTING_HOOKS, but=[self])

    def _run(self, session: pytest.Session, index: ItemIndex, task: messages.Task) -> None:
        item = index.find(task.address) or self._with_parents_parameters(index, task.address)
        following = index.find_any(task.next_address, but=item) if task.next_address else None
        if item is None:
            self.pytest_runtest_logreport(self._explain_absence(index, task.address))
            self._tear_down(session, following)
            return
        self._request = task.request
        pytest_internals.set_location(item, task.location)
        try:
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            for report in self._doubts.held_reports(item, following):
                self._channel.send(as_message(report, self._config))
        except (KeyboardInterrupt, pytest.exit.Exception) as stop:
            self._channel.send(messages.Interrupted(f"{type(stop).__name__}: {stop}".removesuffix(": ")))
            raise
        except Exception as error:
            if not pytest_internals.capture_is_broken(self._config):
                raise
            self._channel.send(messages.Interrupted(f"it closed stdout or stderr ({error})"))
            sys.exit(1)

    def _with_parents_parameters(self, index: ItemIndex, address: Address) -> pytest.Item | None:
        """Give an item the parent's values, where each process makes its own, such as unseeded random ones."""
        if not address.values or not index.find_any(address):
            return None
        try:
            values = loads(self._channel.ask(messages.NeedParameters()).pickled)
        except Exception:  # there were none to send, or their class objects
            return None
        item = index.find_stand_in(address)
        if item is None or parameters_of(item).keys() != values.keys():
            return None
        parameters_of(item).update(values)
        return item

    def _explain_absence(self, index: ItemIndex, address: Address) -> pytest.TestReport:
        if index.find_any(address):
            return bare_report(
                "setup",
                f"{address.name} was not run: the worker collected other parameters than pytest did, and pytest's "
                "cannot be copied to it. Make the parameters the same in every process, for instance with a seed.",
            )
        file = address.function[0]
        for path in sorted(self._uncollected, key=len, reverse=True):
            if file.startswith(path):
                why = self._uncollected[path].longrepr
                reason = why[2] if isinstance(why, tuple) else why
                return bare_report("setup", f"{address.name} was not run: the worker cannot collect {path}:\n{reason}")
        return bare_report("setup", f"{address.name} was not run: the worker finds no such test in {file}")

    def _tear_down(self, session: pytest.Session, item: pytest.Item | None, only_if_failed: bool = False) -> None:
        call = pytest.CallInfo.from_call(lambda: pytest_internals.tear_down_for(session, item), "teardown")
        if call.excinfo or not only_if_failed:
            failure = str(call.excinfo.getrepr(style="short")) if call.excinfo else None
            self.pytest_runtest_logreport(bare_report("teardown", failure))


def _dump_stacks_into(scratch: Path) -> None:
    """Have the Python stack written to a file on a crash, and when the parent asks before it kills a hung worker."""
    file = os.open(scratch / messages.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(file)

    def dump_on_request() -> None:
        while not (scratch / messages.STACK_REQUEST).exists():
            time.sleep(0.1)
        faulthandler.dump_traceback(file)

    if sys.platform == "win32":
        threading.Thread(target=dump_on_request, daemon=True).start()
    else:
        faulthandler.register(signal.SIGUSR2, file)  # works while the GIL is held, too
