"""The baseline: the file of known gaps."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.errors import BaselineError
from pytest_ckptguard.files import decode_text, write_atomically
from pytest_ckptguard.results import BAD_VERDICTS, MODES, OPTIONAL_VERDICTS, Finding

VERSION = 1
MODULE_LEVEL = "<module>"


class KnownFinding(NamedTuple):
    path: str
    function: str
    entry: str  # "rule: key"

    @classmethod
    def of(cls, finding: Finding) -> "KnownFinding":
        return cls(finding.path, finding.function or MODULE_LEVEL, f"{finding.rule}: {finding.key}")


class BaselineKey(NamedTuple):
    """What one test item covers."""

    function: str
    family: str
    group: str
    mode: str


class Baseline:
    def __init__(self) -> None:
        self.findings: Counter[KnownFinding] = Counter()
        self.gaps: dict[BaselineKey, dict[str, str]] = {}  # case id -> verdict

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """The gaps in ``path``; none where there is no such file."""
        baseline = cls()
        try:
            document = json.loads(decode_text(path.read_bytes()), object_pairs_hook=_without_duplicates)
            version = _object(document, "the root").get("version")
            if type(version) is int and version > VERSION:
                raise BaselineError(
                    f"{path}: has format version {version}, and this release reads version {VERSION}; "
                    "upgrade pytest-ckptguard"
                )
            baseline._fill(document)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise BaselineError(f"{path}: cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise BaselineError(
                f"{path}: the baseline is damaged: {error}. Restore it from version control, "
                "or delete it and run with --ckptguard-update-baseline"
            ) from None
        return baseline

    def compare_findings(
        self, findings: Iterable[Finding], was_scanned: Callable[[str], bool]
    ) -> tuple[list[Finding], list[str]]:
        """Mark the known findings, and describe the entries of scanned files that are found no more."""
        left = self.findings.copy()
        marked: list[Finding] = []
        for finding in findings:
            entry = KnownFinding.of(finding)
            marked.append(finding._replace(known=left[entry] > 0))
            left[entry] -= 1
        fixed = [
            f"{known.path}: the baseline lists `{known.entry}` in {known.function}, which is gone; "
            "take it out with `pytest --ckptguard-update-baseline`"
            for known in sorted(left.elements())
            if was_scanned(known.path) and not _is_hidden(known, marked)
        ]
        return marked, fixed

    def replace_findings(self, findings: Sequence[Finding]) -> None:
        hidden = (known for known in self.findings.elements() if _is_hidden(known, findings))
        self.findings = Counter([*map(KnownFinding.of, findings), *hidden])

    def write(self, path: Path) -> None:
        guard: dict[str, Any] = {}
        for known in sorted(self.findings.elements()):
            guard.setdefault(known.path, {}).setdefault(known.function, []).append(known.entry)
        cases: dict[str, Any] = {}
        for scope, gaps in self.gaps.items():
            for case, verdict in gaps.items():
                family = cases.setdefault(scope.function, {}).setdefault(scope.family, {})
                family.setdefault(case, {})[scope.mode] = verdict
        text = f'{{\n "version": {VERSION},\n "guard": {_lines(guard, 3)},\n "cases": {_lines(cases, 3)}\n}}\n'
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            raise BaselineError(f"{path}: cannot be written: {error.strerror}") from None

    def _fill(self, document: dict[str, Any]) -> None:
        if type(document.get("version")) is not int or document["version"] != VERSION:
            raise ValueError(f"'version' must be {VERSION}")
        if set(document) != {"version", "guard", "cases"}:
            raise ValueError("its keys must be 'version', 'guard' and 'cases'")
        for path, functions in _object(document["guard"], "'guard'").items():
            for function, entries in _object(functions, repr(path)).items():
                if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
                    raise ValueError(f"{function!r} of {path!r} must be a list of strings")
                self.findings.update(KnownFinding(path, function, entry) for entry in entries)
        for function, families in _object(document["cases"], "'cases'").items():
            for family, cases in _object(families, repr(function)).items():
                for case, entry in _object(cases, repr(family)).items():
                    by_mode = dict.fromkeys(MODES, entry) if isinstance(entry, str) else _object(entry, repr(case))
                    for mode, verdict in by_mode.items():
                        if mode not in MODES or verdict not in (*BAD_VERDICTS, *OPTIONAL_VERDICTS):
                            raise ValueError(f"{case!r} has an unknown mode or verdict in {entry!r}")
                        scope = BaselineKey(function, family, case.partition("/")[0], mode)
                        self.gaps.setdefault(scope, {})[case] = verdict


def _is_hidden(known: KnownFinding, findings: Iterable[Finding]) -> bool:
    """Its file cannot be read today, so it may well be there still."""
    is_unreadable = any(finding.rule == "unreadable" and finding.path == known.path for finding in findings)
    return is_unreadable and not known.entry.startswith("unreadable:")


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object")
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is listed twice")
    return merged


def _lines(value: Any, levels: int, indent: str = " ") -> str:
    """Sorted JSON with one gap on each line, so that a diff shows just the gaps that came and went."""
    if levels == 0 and isinstance(value, dict) and len(value) == len(MODES) and len(set(value.values())) == 1:
        value = value[MODES[0]]  # one verdict stands for both modes
    if levels == 0 or not value:
        return json.dumps(value, ensure_ascii=False, sort_keys=True)
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _lines(entry, 0) for entry in value) + f"\n{indent}]"
    members = (f"{inner}{_lines(key, 0)}: {_lines(value[key], levels - 1, inner)}" for key in sorted(value))
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"
