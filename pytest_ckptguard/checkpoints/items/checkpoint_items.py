"""Turn the checkpoint markers into items, one for each family and group. No checkpoint is read here."""

from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from pytest_ckptguard.checkpoints.faults.groups import GROUPS, REFERENCES_GROUP, Compared, Group
from pytest_ckptguard.checkpoints.items.item_spec import (
    CHECKPOINT,
    FAMILY,
    TOKEN_IDS,
    CheckpointItemSpec,
    ErrorName,
    spec_of,
)
from pytest_ckptguard.errors import CkptguardError, SettingsError
from pytest_ckptguard.settings.parse import closest
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.markers import CHECKPOINT_MARKERS, MALFORMED, VALID
from pytest_ckptguard.support.patterns import may_match_in
from pytest_ckptguard.support.results import DEFAULT_FAMILY

_VALID_KEYWORDS = ("groups", "cases", "families", "optimized")
_MALFORMED_KEYWORDS = ("fixtures", "errors", *_VALID_KEYWORDS)


def parametrize(metafunc: pytest.Metafunc, run: RunConfig) -> None:
    """Give a marked test one item for each family and group."""
    definition = metafunc.definition
    try:
        has_token_ids = _asks_for_token_ids(definition)
        specs = _specs(definition, run, has_token_ids)
        fault_fixtures = sorted({each.group for each in specs if each.is_fixture})
        is_family_shared = _check_fixtures(definition, fault_fixtures, has_token_ids)
    except CkptguardError as error:
        problem = f"{definition.nodeid}: {error}"
    else:
        if FAMILY not in metafunc.fixturenames:
            metafunc.fixturenames.append(FAMILY)
        names = (FAMILY, CHECKPOINT, TOKEN_IDS) if has_token_ids else (FAMILY, CHECKPOINT)
        values = [
            pytest.param(
                *(each.family, each, None)[: len(names)],
                id=each.id,
                marks=[pytest.mark.skip(reason=each.skip)] if each.skip else [],
            )
            for each in specs
        ]
        # As a marker, since only that overrides the parameters of a project's own fixtures of these names.
        mark = pytest.mark.parametrize(names, values, scope="session" if is_family_shared else None)
        definition.add_marker(mark, append=False)
        return
    pytest.fail(problem, pytrace=False)


def _asks_for_token_ids(definition: pytest.Function) -> bool:
    """Tell whether the test has the argument `token_ids`, and no fixture or parameter of the project fills it."""
    is_filled = TOKEN_IDS in _parametrized(definition) or pytest_internals.fixtures_named(definition, TOKEN_IDS)
    return TOKEN_IDS in pytest_internals.argument_names(definition) and not is_filled


def _parametrized(definition: pytest.Function) -> Iterator[str]:
    for mark in definition.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        yield from (name.strip() for name in (given.split(",") if isinstance(given, str) else given))


def _specs(definition: pytest.Item, run: RunConfig, has_token_ids: bool) -> list[CheckpointItemSpec]:
    found: dict[tuple[str, str], CheckpointItemSpec] = {}
    marks = [mark for mark in definition.iter_markers() if mark.name in CHECKPOINT_MARKERS]
    for mark in sorted(marks, key=lambda mark: mark.name != MALFORMED):  # stable, so the closest marker wins
        try:
            for spec in _read_marker(mark, run, has_token_ids):
                found.setdefault((spec.family, spec.group), spec)
        except SettingsError as error:
            raise SettingsError(f"{mark.name}: {error}") from None
    order = list(dict.fromkeys(family for family, _ in found))
    compared = {spec.family for spec in found.values() if has_token_ids and spec.has_reference}
    specs = (spec._replace(has_reference=spec.family in compared) for spec in found.values())
    return sorted(specs, key=lambda spec: order.index(spec.family))


def _read_marker(mark: pytest.Mark, run: RunConfig, has_token_ids: bool) -> Iterator[CheckpointItemSpec]:
    allowed = _MALFORMED_KEYWORDS if mark.name == MALFORMED else _VALID_KEYWORDS
    if mark.args:
        raise SettingsError(f"it takes keywords only ({', '.join(allowed)}), and got {mark.args[0]!r}")
    _require_known("keyword", mark.kwargs, allowed)
    optimized = mark.kwargs.get("optimized", True)
    if not isinstance(optimized, bool):
        raise SettingsError(f"optimized must be True or False, not {optimized!r}")
    cases = _names(mark, "cases")
    if cases == ():
        raise SettingsError("with an empty list of cases, the test has no case")
    groups, fixtures = _groups(mark, cases or (), run.settings, has_token_ids)
    errors = _errors(mark.kwargs.get("errors"))
    for family in _families(_names(mark, "families"), run):
        for group in (*groups, *fixtures):
            yield CheckpointItemSpec(
                family=family,
                group=group,
                is_fixture=group in fixtures,
                errors=errors or run.settings.errors_for(family),
                optimized=optimized,
                other_groups=tuple(other for other in groups if other != group),
                other_fixtures=tuple(other for other in fixtures if other != group),
                skip=run.settings.family(family).skip,
                cases=cases or (),
                has_token_ids=has_token_ids,
                has_reference=group in groups and GROUPS[group].compared is Compared.WITH_REFERENCE,
            )


def _groups(
    mark: pytest.Mark, cases: tuple[str, ...], settings: Settings, has_token_ids: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the marker's groups of the catalogue, and its fault fixtures. A fixture displaces a group of its name."""
    named, fixtures = _names(mark, "groups"), _names(mark, "fixtures") or ()
    offered = {name: group for name, group in GROUPS.items() if group.is_valid == (mark.name != MALFORMED)}
    asked = named or tuple(name for name in offered if any(pattern.startswith(f"{name}/") for pattern in cases))
    for name in asked:
        if name in GROUPS and name not in offered:
            raise SettingsError(
                f"the group {name!r} belongs to the marker {VALID if mark.name == MALFORMED else MALFORMED}"
            )
        _require_known("group", [name], offered)

    def is_default(group: Group) -> bool:
        if group.name == REFERENCES_GROUP:
            return bool(settings.references or any(family.references for family in settings.per_family.values()))
        return group.is_default or (has_token_ids and group.compared is Compared.WITH_REFERENCE)

    groups = (
        tuple(name for name, group in offered.items() if is_default(group) or name in asked) if named is None else named
    )
    groups = tuple(name for name in groups if name not in fixtures)
    for pattern in cases:
        if not any(may_match_in(pattern, name) for name in (*groups, *fixtures)):
            raise SettingsError(f"{pattern!r} in cases matches no case of the groups {', '.join((*groups, *fixtures))}")
    if not groups and not fixtures:
        raise SettingsError("with no groups and no fixtures, the test has no case")

    def wanted(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if not cases or any(may_match_in(pattern, name) for pattern in cases))

    return wanted(groups), wanted(fixtures)


def _families(chosen: tuple[str, ...] | None, run: RunConfig) -> tuple[str, ...]:
    if chosen == ():
        raise SettingsError("with no families, the test has no case")
    if run.families is None:
        return chosen or (DEFAULT_FAMILY,)
    _require_known("family", chosen or (), run.families)
    return chosen or run.families


def _names(mark: pytest.Mark, keyword: str) -> tuple[str, ...] | None:
    value = mark.kwargs.get(keyword)
    if value is None:
        return None
    names = _several(value)
    if not all(isinstance(name, str) and name for name in names):
        raise SettingsError(f"{keyword} must be a list of names, not {value!r}")
    return tuple(dict.fromkeys(sorted(names) if isinstance(value, set | frozenset) else names))


def _errors(value: Any) -> tuple[ErrorName, ...]:
    errors = () if value is None else _several(value)
    is_class = (
        isinstance(each, str) or (isinstance(each, type) and issubclass(each, BaseException)) for each in errors
    )
    if value is not None and not (errors and all(is_class)):
        raise SettingsError(f"errors must be exception classes or their dotted names, not {value!r}")
    return errors


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else (value,)


def _require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingsError(f"unknown {kind} {name!r}{closest(name, known)}")


def _check_fixtures(definition: pytest.Function, fault_fixtures: list[str], has_token_ids: bool) -> bool:
    """Check the test's fixtures, and return whether one that outlives a single test asks for the family."""
    if CHECKPOINT not in pytest_internals.argument_names(definition):
        raise SettingsError(f"the test must have the argument `{CHECKPOINT}`, and load it")
    if getattr(definition.obj, "is_hypothesis_test", False):
        raise SettingsError(
            "Hypothesis would call the test many times for one case, and one example that raises would pass for "
            "a refusal. Use pytest.mark.parametrize in place of @given"
        )
    if {FAMILY, CHECKPOINT} & set(_parametrized(definition)):
        raise SettingsError(f"`{FAMILY}` and `{CHECKPOINT}` come from the marker; choose families with families=")
    for name in fault_fixtures:
        if not pytest_internals.fixtures_named(definition, name):
            raise SettingsError(f"{MALFORMED}: there is no fixture {name!r}")
    pending = [*pytest_internals.first_fixtures(definition), "valid_checkpoint", *fault_fixtures]
    seen, is_family_shared = {FAMILY, CHECKPOINT}, False
    of_one_load = {CHECKPOINT, TOKEN_IDS} if has_token_ids else {CHECKPOINT}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        for fixture in pytest_internals.fixtures_named(definition, name):
            for argument in of_one_load.intersection(fixture.argnames):
                raise SettingsError(
                    f"the fixture {name!r} asks for `{argument}`. Only the test function may: it is called once "
                    "for each case, while a fixture is set up once"
                )
            is_family_shared |= FAMILY in fixture.argnames and fixture.scope != "function"
            pending += fixture.argnames
    return is_family_shared


def deselect_other_groups(items: list[pytest.Item], run: RunConfig) -> None:
    """Take out the checkpoint items of which no case can match --ckptguard-case."""
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        spec = spec_of(item)
        may_match = not spec or any(may_match_in(pattern, spec.group) for pattern in run.case_patterns)
        (kept if may_match else dropped).append(item)
    if dropped:
        run.config.hook.pytest_deselected(items=dropped)
        items[:] = kept
