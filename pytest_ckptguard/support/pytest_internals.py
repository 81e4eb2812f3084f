"""All use of the private API of pytest and xdist. When a new release breaks the plugin, the fix belongs here."""

import copy
import dataclasses
import os
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pytest
from _pytest import main, runner
from _pytest.assertion import rewrite
from _pytest.compat import NOTSET
from _pytest.mark.structures import NodeKeywords

AnyItem = TypeVar("AnyItem", bound=pytest.Item)


def append_to_name(item: pytest.Item, suffix: str, keep_name: bool) -> None:
    """Add to an item's node id, and to its name unless pytest will look up the test by that."""
    nodeid = item.nodeid + suffix
    if keep_name:
        item.extra_keyword_matches.add(item.name + suffix)
    else:
        item.name += suffix
    if hasattr(item, "_id"):  # structured node ids came with pytest 9.2
        item._id = item._id.parse(nodeid)
    else:
        setattr(item, "_nodeid", nodeid)  # noqa: B010
    vars(item).pop("location", None)
    item.keywords[item.name] = True


def id_for_reports(item: pytest.Item) -> Any:
    """Return the item's id in a form that a report need not parse again, as it would from pytest 9.2 on."""
    return getattr(item, "_id", None) or item.nodeid


def set_location(item: pytest.Item, location: tuple[str, int | None, str]) -> None:
    """Give an item its location. Finding one is a tenth of the cost of a trivial test."""
    vars(item)["location"] = location


def duplicate(item: AnyItem) -> AnyItem:
    """Copy an item, whichever plugin made it, so that the two share nothing mutable."""
    other = copy.copy(item)
    other.own_markers = list(item.own_markers)
    other.extra_keyword_matches = set(item.extra_keyword_matches)
    other.user_properties = list(item.user_properties)
    other._report_sections = []
    other.stash = other._store = pytest.Stash()
    other.stash._storage.update(item.stash._storage)
    other.keywords = NodeKeywords(other)
    if isinstance(item.keywords, NodeKeywords):
        other.keywords.update(item.keywords._markers)
    if isinstance(other, pytest.Function):
        other._initrequest()
    return other


def is_found_by_name(item: pytest.Item) -> bool:
    """Tell whether pytest looks up the test's method by the item's name each time, as it does for unittest."""
    return any(kind.__name__ == "TestCaseFunction" for kind in type(item).__mro__)


def run_here(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    """Run an item as pytest itself does, whichever plugin would have taken it over."""
    return runner.pytest_runtest_protocol(item, nextitem)


def tear_down_for(session: pytest.Session, item: pytest.Item | None) -> None:
    """Finish the fixtures that ``item`` does not share; all of them for None."""
    session._setupstate.teardown_exact(item)


def argument_names(item: pytest.Function) -> Sequence[str]:
    """Return what the test function itself asks for."""
    return item._fixtureinfo.argnames


def fixture_value(item: pytest.Function, name: str) -> Any:
    return item._request.getfixturevalue(name)


def first_fixtures(item: pytest.Function) -> Sequence[str]:
    """Return the test's arguments, and the fixtures that autouse and ``usefixtures`` give it."""
    return item._fixtureinfo.initialnames


def fixtures_in_use(item: pytest.Item, name: str) -> list[Callable[..., object]]:
    """Return the functions behind the item's fixture ``name``."""
    if name not in getattr(item, "fixturenames", ()):
        return []
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).get(name, ())
    return [definition.func for definition in _in_effect(definitions)]


def fixtures_named(item: pytest.Item, name: str) -> list[pytest.FixtureDef[Any]]:
    """Return what ``item`` would get if it asked for ``name``."""
    return _in_effect(item.session._fixturemanager.getfixturedefs(name, item) or ())


def _in_effect(definitions: Sequence[pytest.FixtureDef[Any]]) -> list[pytest.FixtureDef[Any]]:
    """Return the closest definition, and those that it overrides and asks for."""
    found = []
    for definition in reversed(definitions):
        found.append(definition)
        if definition.argname not in definition.argnames:
            break
    return found


def is_subtest(report: pytest.TestReport) -> bool:
    return "context" in vars(report)


def xdist_input(config: pytest.Config) -> dict[str, Any] | None:
    """Return what xdist's controller told this process, or None if it is no xdist worker."""
    return getattr(config, "workerinput", None)


def pose_as_xdist_worker(config: pytest.Config, given: Mapping[str, Any]) -> None:
    vars(config).update(workerinput=dict(given), workeroutput={})


def xdist_output(config_or_node: Any) -> dict[str, Any]:
    """Return what an xdist worker hands to the controller as it ends."""
    return getattr(config_or_node, "workeroutput", {})


def tell_xdist_node(node: Any, values: Mapping[str, Any]) -> None:
    node.workerinput.update(values)


@contextmanager
def listed_reports(terminal: pytest.TerminalReporter, kind: str) -> Iterator[list[Any]]:
    """Give the reports of this kind that the terminal lists. Changes to the list are undone afterwards."""
    listed = terminal.stats.get(kind, [])
    everything = list(listed)
    try:
        yield listed
    finally:
        listed[:] = everything


def run_all_after(config: pytest.Config, endings: tuple[str, ...]) -> None:
    """Make --lf run every test, if one of the last failures has an id with such an ending."""
    plugin = config.pluginmanager.get_plugin("lfplugin")
    if plugin and config.getoption("lf") and any(str(nodeid).endswith(endings) for nodeid in plugin.lastfailed):
        plugin.active = config.option.lf = False
        config.pluginmanager.unregister(name="lfplugin-collwrapper")


def forget_last_failures(config: pytest.Config, endings: tuple[str, ...]) -> None:
    """Take the ids with such an ending out of the failures that --lf remembers."""
    failures = getattr(config.pluginmanager.get_plugin("lfplugin"), "lastfailed", {})
    for nodeid in [nodeid for nodeid in failures if str(nodeid).endswith(endings)]:
        del failures[nodeid]


def comes_from_fixture(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "_pytest.fixtures" for frame, _ in frames)


def has_empty_parameter_set(item: pytest.Item) -> bool:
    callspec = getattr(item, "callspec", None)
    return callspec is not None and any(value is NOTSET for value in callspec.params.values())


def fail_for_subtests(report: pytest.TestReport, config: pytest.Config) -> None:
    """Fail a test whose subtests failed. pytest does so only when a terminal asks, and a worker has none."""
    if report.when == "call" and (plugin := config.pluginmanager.get_plugin("subtests")):
        plugin.pytest_report_teststatus(report=report, config=config)


def report_from(data: dict[str, Any], config: pytest.Config) -> pytest.TestReport:
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(config=config, data=data)
    if context := data.get("_subtest.context"):  # pytest has just taken the repr of each repr
        object.__setattr__(vars(report)["context"], "kwargs", context["kwargs"])
    return report


def mute_hooks(config: pytest.Config, names: Iterable[str], but: Collection[object]) -> None:
    for name in names:
        caller = getattr(config.pluginmanager.hook, name)
        for plugin in {id(found.plugin): found.plugin for found in caller.get_hookimpls()}.values():
            if not any(plugin is kept for kept in but):
                caller._remove_plugin(plugin)


def capture_into(config: pytest.Config, stdout: Path, stderr: Path) -> None:
    """Give pytest's capture files a name, so that what a process printed outlives it."""
    for stream, path in zip(_capture_files(config), (stdout, stderr), strict=False):
        with open(path, "w+b") as file:
            os.dup2(file.fileno(), stream.fileno(), inheritable=False)


def capture_is_broken(config: pytest.Config) -> bool:
    return any(stream.closed for stream in _capture_files(config))


def _capture_files(config: pytest.Config) -> list[Any]:
    capture = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)
    return [capture.out.tmpfile, capture.err.tmpfile] if capture and config.getoption("capture") == "fd" else []


def limit_rewriting(may_rewrite: Callable[[str, str], bool], level: int) -> None:
    """Before pytest starts, limit its rewriting to the modules that ``may_rewrite`` allows, by name and file."""
    hook: Any = rewrite.AssertionRewritingHook
    would_rewrite = hook._should_rewrite
    hook._should_rewrite = lambda self, name, file, state: (
        would_rewrite(self, name, file, state) and may_rewrite(name, file)
    )
    # -O and -OO would share a cache of rewritten modules, and one of them has no docstrings.
    rewrite.PYC_TAIL = f".{rewrite.PYTEST_TAG}-ckptguard{level}.pyc"
    # Under -W error, pytest's warning about -O would end the worker.
    setattr(pytest.Config, "_warn_about_missing_assertion", lambda self, mode: None)  # noqa: B010


def spare_from_rewriting(config: pytest.Config, package: str) -> None:
    """Keep pytest from rewriting a plugin's modules, which it would parse on every run where it has no cache."""
    hook: Any = config.pluginmanager.rewrite_hook
    if isinstance(hook, rewrite.AssertionRewritingHook):
        hook._must_rewrite -= {name for name in hook._must_rewrite if name.partition(".")[0] == package}
        hook._marked_for_rewrite_cache.clear()


def ignore_early_imports() -> None:
    """Silence the warning about plugins that a worker imports before pytest can rewrite them."""
    setattr(rewrite.AssertionRewritingHook, "_warn_already_imported", lambda self, name: None)  # noqa: B010


def take_files_literally() -> None:
    """Let pytest collect a file whose path has "[" or "::", which it would read as the name of a test."""
    resolve = main.resolve_collection_argument

    def resolve_literally(folder: Path, argument: str, *more: Any, **options: Any) -> Any:
        if os.path.isabs(argument) and os.path.isfile(argument):
            return dataclasses.replace(resolve(folder, ".", *more), path=Path(argument))
        return resolve(folder, argument, *more, **options)

    setattr(main, "resolve_collection_argument", resolve_literally)  # noqa: B010


def revive_excinfo_match() -> None:
    """Make ``excinfo.match`` work under -O. It is a bare assert inside pytest, and would match anything."""

    def match(self: pytest.ExceptionInfo[BaseException], regexp: str | re.Pattern[str]) -> bool:
        __tracebackhide__ = True
        text = "\n".join([str(self.value), *getattr(self.value, "__notes__", ())])
        if not re.search(regexp, text):
            raise AssertionError(f"Regex pattern did not match.\n Regex: {regexp!r}\n Input: {text!r}")
        return True

    setattr(pytest.ExceptionInfo, "match", match)  # noqa: B010


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    """Return the values with which the item was parametrized."""
    parameters: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
    return parameters
