"""The plugin that makes a pytest session a worker: it collects some files, then runs the items that it is sent."""

import gc
import sys
import warnings
from collections.abc import Generator, Mapping
from pickle import loads  # by name, since a test may patch the module
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.worker import child_options, line_coverage, messages, stacks
from pytest_ckptguard.worker.addresses import Address, Directory, parameters_of
from pytest_ckptguard.worker.channel import Channel
from pytest_ckptguard.worker.plain_reports import as_message, bare_report

if TYPE_CHECKING:
    from coverage import Coverage


class ChildSession:
    __name__ = "ckptguard-worker"  # pluggy registers it under this, and the plugin looks it up

    def __init__(self, start: messages.Start, channel: Channel, measurement: "Coverage | None") -> None:
        self.mode = start.mode
        self.scratch = start.scratch
        self.send = channel.send
        self.receive = channel.receive
        self.tasks_done = 0
        self.loads_so_far: Mapping[str, Any] = {}
        self._start = start
        self._measurement = measurement
        self._items: list[pytest.Item] = []
        self._uncollected: dict[str, pytest.CollectReport] = {}
        self._doubtful: set[str] = set()
        self._is_muted = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        child_options.adjust_early(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = self._config = yield
        child_options.adjust(config.option, self.scratch)
        vars(config.option).update(self._start.options)
        if self._start.xdist_input is not None:  # fixtures choose ports and databases by it
            vars(config).update(workerinput=dict(self._start.xdist_input), workeroutput={})
        return config

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        stacks.keep_ready(self.scratch)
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
            self.send(messages.Collecting(str(collector.path)))
        report = yield
        if not report.passed:
            self._uncollected[str(collector.path)] = report
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)  # here, before any plugin can deselect it

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        directory = Directory(self._items)
        self.send(messages.Ready())
        while isinstance(run := self.receive(), messages.Run):
            self.loads_so_far = run.loads_so_far
            for task in run.tasks:
                self._run(session, directory, task)
                self.loads_so_far = {}
                self.tasks_done += 1
                self._note_doubtful_modules()
                if self._measurement:
                    line_coverage.flush(self._measurement)
                is_spent = pytest_internals.capture_is_broken(self._config)
                self.send(messages.Done(is_spent))
                if is_spent:
                    break
        self._tear_down(session, None, only_if_failed=True)
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        self.send(messages.TimeLimit(settings.timeout))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.send(as_message(report, self._config))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the parent has had the others itself
            category, place = warning_message.category, (warning_message.filename, warning_message.lineno)
            self.send(messages.Warned(str(warning_message.message), category.__module__, category.__name__, *place))

    def _mute_reporting(self) -> None:
        self._is_muted = True
        pytest_internals.mute_hooks(self._config, child_options.REPORTING_HOOKS, but=[self])

    def _run(self, session: pytest.Session, directory: Directory, task: messages.Task) -> None:
        item = directory.find(task.address) or self._with_parents_parameters(directory, task.address)
        following = directory.find_any(task.next_address, but=item) if task.next_address else None
        if item is None:
            self.pytest_runtest_logreport(self._explain_absence(directory, task.address))
            self._tear_down(session, following)
            return
        pytest_internals.set_location(item, task.location)
        try:
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except (KeyboardInterrupt, pytest.exit.Exception) as stop:
            self.send(messages.Interrupted(f"{type(stop).__name__}: {stop}".removesuffix(": ")))
            raise
        except Exception as error:
            if not pytest_internals.capture_is_broken(self._config):
                raise
            self.send(messages.Interrupted(f"it closed stdout or stderr ({error})"))
            sys.exit(1)

    def _with_parents_parameters(self, directory: Directory, address: Address) -> pytest.Item | None:
        """For values that each process makes anew, such as unseeded random ones."""
        if not address.values or not directory.find_any(address):
            return None
        self.send(messages.NeedParameters())
        try:
            values = loads(self.receive().pickled)
        except Exception:  # there were none to send, or their class objects
            return None
        item = directory.find_stand_in(address)
        if item is None or parameters_of(item).keys() != values.keys():
            return None
        parameters_of(item).update(values)
        return item

    def _explain_absence(self, directory: Directory, address: Address) -> pytest.TestReport:
        if directory.find_any(address):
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

    def _note_doubtful_modules(self) -> None:
        for file in sorted(self._start.own_checks.doubtful - self._doubtful) if self._start.own_checks else ():
            self._doubtful.add(file)
            text = (
                "under python -O this module lost its asserts, as code under test. If it holds checks of the tests, "
                "move it into their folder, named tests; if not, put it in the ckptguard `boundary`."
            )
            self.send(messages.Warned(text, "pytest", "PytestWarning", file, 1))
