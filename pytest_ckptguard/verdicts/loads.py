"""Write one checkpoint to a fresh path, give it to the test's body, and see what happens."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import MappingProxyType

from pytest_ckptguard.errors import HOW_TO_SKIP, CannotBuild, CkptguardError
from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.verdicts.digest import digest, drain
from pytest_ckptguard.verdicts.judge import Judge
from pytest_ckptguard.verdicts.outcome import Outcome
from pytest_ckptguard.workspace import CaseWorkspace, Writer


class NotJudged(CkptguardError):
    """Nothing can be said of an item's cases."""


class Watch:
    """Hears of each load. This one is for a debugger, in pytest's own process; a worker's enforces the limits."""

    keeps_errors = True
    so_far: Mapping[str, Outcome] = MappingProxyType({})  # loads of this item by workers that have died

    def begin(self, name: str, progress: str, is_control: bool) -> None:
        pass

    def end(self, name: str, outcome: Outcome) -> None:
        pass

    def close(self) -> None:
        pass


class Loads:
    def __init__(
        self,
        body: Callable[[Path], object],
        copy: CaseWorkspace,
        scratch: Path,
        judge: Judge,
        watch: Watch,
        *,
        skips: tuple[type[BaseException], ...] = (),
        stops: tuple[type[BaseException], ...] = (),
        trace: Callable[[Case | None], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """``skips`` are how a body opts out, and ``stops`` end the whole run."""
        self.copy = copy
        self.progress = ""
        self.errors: dict[str, BaseException] = {}  # by load; kept only where a debugger may want them
        self._body = body
        self._scratch = scratch
        self._judge = judge
        self._watch = watch
        self._skips = skips
        self._stops: tuple[type[BaseException], ...] = (KeyboardInterrupt, *stops)
        self._trace = trace

    def control(self, name: str, write: Writer, with_digest: bool) -> tuple[Outcome, bytes | None]:
        """Always loaded anew, unless it has killed a worker."""
        earlier = self._watch.so_far.get(name)
        if earlier and earlier.verdict in ("crashed", "hung"):
            return earlier, None
        return self._load(name, write, None, with_digest, None, is_control=True)

    def once(self, name: str, write: Writer, case: Case | None, expected: bytes | None) -> Outcome:
        """``expected`` is the digest to compare the result with, if it matters."""
        return self._watch.so_far.get(name) or self._load(name, write, case, bool(expected), expected)[0]

    def _load(
        self,
        name: str,
        write: Writer,
        case: Case | None,
        with_digest: bool,
        expected: bytes | None,
        is_control: bool = False,
    ) -> tuple[Outcome, bytes | None]:
        with self.copy.case_folder(self._scratch) as folder:
            try:
                path = write(folder)
            except CannotBuild as error:
                return Outcome("skipped", detail=str(error).replace(str(folder), "")), None
            self._watch.begin(name, self.progress, is_control)
            outcome, found = self._call(name, path, folder, case, with_digest)
            if expected and outcome.returned:
                outcome = outcome._replace(is_same=None if found is None else found == expected)
            self._watch.end(name, outcome)
            return outcome, found

    def _call(
        self, name: str, path: Path, folder: Path, case: Case | None, with_digest: bool
    ) -> tuple[Outcome, bytes | None]:
        try:
            with self._trace(case):
                result = self._body(path)
                if with_digest:
                    return Outcome("accepted"), digest(result)
                drain(result)
                return Outcome("accepted"), None
        except self._stops:
            raise
        except self._skips as skip:
            raise NotJudged(
                f"the test skipped while it loaded {name} ({skip}), so nothing was checked. {HOW_TO_SKIP}"
            ) from None
        except BaseException as error:
            if self._watch.keeps_errors:
                self.errors[name] = error
            return self._judge.raised(error, case, folder), None
