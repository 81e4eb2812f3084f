"""Read, compare and update the baseline: the file of known findings and gaps."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.errors import BaselineError
from pytest_ckptguard.support.files import decode_text, installed_module, write_atomically
from pytest_ckptguard.support.results import MODES, Finding
from pytest_ckptguard.support.verdicts import BAD_VERDICTS, OPTIONAL_VERDICTS, Verdict

VERSION = 3  # a file gets the lowest version that can hold its entries
RECORDED_VERDICTS = (Verdict.LOADED, Verdict.DECLINED)  # some groups have these on record, although they are no gaps
MODULE_LEVEL = "<module>"
LOCK_SECONDS = 60

_STORED_VERDICTS = (*BAD_VERDICTS, *OPTIONAL_VERDICTS, *RECORDED_VERDICTS)
_UNREADABLE = "unreadable"
_CONFLICT = re.compile(r"(?ms)^<{7,}[^\n]*\n(?P<ours>.*?)(?:^\|{7,}.*?)?^={7,}\r?\n(?P<theirs>.*?)^>{7,}[^\n]*\n?")


class KnownFinding(NamedTuple):
    """A finding of the source guard, as the baseline lists it."""

    path: str  # for an installed package, whose path differs between machines, the name of the module
    function: str
    entry: str  # "rule: key"

    @classmethod
    def of(cls, finding: Finding) -> "KnownFinding":
        path = installed_module(finding.path) or finding.path
        return cls(path, finding.function or MODULE_LEVEL, f"{finding.rule}: {finding.key}")

    @property
    def is_unreadable(self) -> bool:
        return self.entry.startswith(f"{_UNREADABLE}:")


class BaselineKey(NamedTuple):
    """The cases that one test item covers."""

    function: str
    family: str
    group: str
    mode: str


class Baseline:
    """The findings and gaps that a project knows of, and that do not fail its runs."""

    def __init__(self) -> None:
        self.findings: Counter[KnownFinding] = Counter()
        self.gaps: dict[BaselineKey, dict[str, str]] = {}  # case id -> verdict

    @classmethod
    def read(cls, path: Path, allow_conflicts: bool = False) -> "Baseline":
        """Read the file; an absent one is empty. With ``allow_conflicts``, both sides of a merge conflict count."""
        baseline = cls()
        try:
            text = decode_text(path.read_bytes())
            if not _CONFLICT.search(text):
                baseline._add(json.loads(text, object_pairs_hook=_without_duplicates), path)
            elif allow_conflicts:
                for side in ("theirs", "ours"):
                    baseline._add(_read_by_indentation(_CONFLICT.sub(rf"\g<{side}>", text)), path)
            else:
                raise BaselineError(
                    f"{path}: the baseline has a merge conflict. Run `pytest --ckptguard-update-baseline`, "
                    "which reads both sides and writes a clean file"
                )
        except FileNotFoundError:
            pass
        except OSError as error:
            raise BaselineError(f"{path}: cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise BaselineError(
                f"{path}: the baseline is damaged: {error}. Mend it, or restore it from version control"
            ) from None
        return baseline

    @classmethod
    @contextmanager
    def updating(cls, path: Path) -> Iterator["Baseline"]:
        """Lock the file, read it afresh, and write it when the block ends without an error."""
        from filelock import SoftFileLock, Timeout  # this kind of lock leaves no file behind

        lock = SoftFileLock(os.path.realpath(path) + ".lock", timeout=LOCK_SECONDS)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise BaselineError(f"{path}: is locked; if no other update is running, delete {lock.lock_file}") from None
        except OSError as error:
            raise BaselineError(f"{path}: cannot be written: {error.strerror}") from None
        try:
            baseline = cls.read(path, allow_conflicts=True)
            yield baseline
            baseline.write(path)
        finally:
            lock.release()

    def compare_findings(
        self, findings: Iterable[Finding], was_scanned: Callable[[str], bool]
    ) -> tuple[list[Finding], list[str]]:
        """Mark the known findings, and describe the entries of scanned files that are found no more."""
        left = self.findings.copy()
        marked: list[Finding] = []
        for finding in findings:
            entry = KnownFinding.of(finding)
            marked.append(finding._replace(known=left[entry] > 0 and not entry.is_unreadable))
            left[entry] -= 1
        unreadable = _unreadable_files(marked)
        fixed = [
            f"{known.path}: the baseline lists `{known.entry}` in {known.function}, which is gone; "
            "take it out with `pytest --ckptguard-update-baseline`"
            for known in sorted(left.elements())
            if was_scanned(known.path) and known.path not in unreadable
        ]
        return marked, fixed

    def replace_findings(self, findings: Sequence[Finding]) -> None:
        """Record today's findings. That a file cannot be read is never recorded, and its old entries stay."""
        unreadable = _unreadable_files(findings)
        entries = [known for known in self.findings.elements() if known.path in unreadable]
        entries += map(KnownFinding.of, findings)
        self.findings = Counter(known for known in entries if not known.is_unreadable)

    def write(self, path: Path) -> None:
        guard: dict[str, Any] = {}
        for known in sorted(self.findings.elements()):
            guard.setdefault(known.path, {}).setdefault(known.function, []).append(known.entry)
        cases: dict[str, Any] = {}
        for scope, gaps in self.gaps.items():
            for case, verdict in gaps.items():
                family = cases.setdefault(scope.function, {}).setdefault(scope.family, {})
                family.setdefault(case, {})[scope.mode] = verdict
        has_forms = any(verdict in RECORDED_VERDICTS for gaps in self.gaps.values() for verdict in gaps.values())
        has_options = any(gaps and key.group == "options" for key, gaps in self.gaps.items())
        version = 3 if has_options else 2 if has_forms else 1
        text = f'{{\n "version": {version},\n "guard": {_lines(guard, 3)},\n "cases": {_lines(cases, 3)}\n}}\n'
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            raise BaselineError(f"{path}: cannot be written: {error.strerror}") from None

    def _add(self, document: Any, path: Path) -> None:
        version = _object(document, "the root").get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"'version' must be a number from 1 to {VERSION}")
        if version > VERSION:
            raise BaselineError(
                f"{path}: has format version {version}, and this release reads up to version {VERSION}; "
                "upgrade pytest-ckptguard"
            )
        if set(document) != {"version", "guard", "cases"}:
            raise ValueError("its keys must be 'version', 'guard' and 'cases'")
        self._add_findings(_object(document["guard"], "'guard'"))
        self._add_gaps(_object(document["cases"], "'cases'"))

    def _add_findings(self, files: dict[str, Any]) -> None:
        for file, functions in files.items():
            for function, entries in _object(functions, repr(file)).items():
                if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
                    raise ValueError(f"{function!r} of {file!r} must be a list of strings")
                for entry, count in Counter(entries).items():
                    known = KnownFinding(installed_module(file) or file, function, entry)
                    self.findings[known] = max(self.findings[known], count)  # both sides of a conflict may list it

    def _add_gaps(self, functions: dict[str, Any]) -> None:
        for function, families in functions.items():
            for family, cases in _object(families, repr(function)).items():
                for case, entry in _object(cases, repr(family)).items():
                    group = case.partition("/")[0]
                    by_mode = dict.fromkeys(MODES, entry) if isinstance(entry, str) else _object(entry, repr(case))
                    for mode, verdict in by_mode.items():
                        if mode not in MODES or verdict not in _STORED_VERDICTS:
                            raise ValueError(f"{case!r} has an unknown mode or verdict in {entry!r}")
                        self.gaps.setdefault(BaselineKey(function, family, group, mode), {})[case] = verdict


def _unreadable_files(findings: Iterable[Finding]) -> set[str]:
    return {KnownFinding.of(finding).path for finding in findings if finding.rule == _UNREADABLE}


def _read_by_indentation(text: str) -> dict[str, Any]:
    """Read JSON that has one member on each line. After a merge, its commas and closing brackets cannot be trusted."""
    root: dict[str, Any] = {}
    holders: list[tuple[int, Any]] = [(-1, root)]  # the open objects and lists, each with its indentation
    for line in text.split("\n"):
        member, indentation = line.strip().rstrip(","), len(line) - len(line.lstrip())
        if member in ("", "{", "}", "]"):
            continue
        while holders[-1][0] >= indentation:
            holders.pop()
        holder = holders[-1][1]
        if isinstance(holder, list):
            holder.append(json.loads(member))
            continue
        closing = {"{": "}", "[": "]"}.get(member[-1], "")
        for key, value in json.loads("{" + member + closing + "}").items():
            if closing and isinstance(holder.get(key), type(value)):
                value = holder[key]
            holder[key] = value
            if closing:
                holders.append((indentation, value))
    return root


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
