"""The verdicts that a case can get, and the harm that each stands for."""

from enum import Enum


class _Word(str, Enum):
    """A member is its word in every output, as with the StrEnum of Python 3.11."""

    __str__ = str.__str__
    __repr__ = str.__repr__


class Harm(_Word):
    """What a gap does to the loader's users. The gravest comes first."""

    WRONG_MODEL = "wrong-model"
    ACCEPTED = "accepted"
    CRASH = "crash"
    REFUSED = "refused"
    WRONG_ERROR = "wrong-error"
    UNCHECKED = "unchecked"


class Verdict(_Word):
    """What a loader did with one case. The gravest comes first.

    A row has the word, the harm, whether it is a gap under the default settings, and its meaning.
    """

    harm: Harm | None
    is_gap: bool
    meaning: str

    CHANGED = "changed", Harm.WRONG_MODEL, True, "a valid checkpoint loaded with another result"
    UNUSED = "unused", Harm.WRONG_MODEL, True, "the loader never uses this tensor"
    ACCEPTED = "accepted", Harm.ACCEPTED, True, "the loader took it without an error"
    ASSERT = "assert", Harm.ACCEPTED, True, "only an assert stopped it, and python -O removes asserts"
    CRASHED = "crashed", Harm.CRASH, True, "the loader killed its process or ran out of memory"
    HUNG = "hung", Harm.CRASH, True, "the loader did not finish in time"
    REFUSED = "refused", Harm.REFUSED, True, "the loader refused a valid checkpoint"
    DECLINED = "declined", Harm.REFUSED, False, "the loader does not support this form or option of the model"
    WRONG_ERROR = "wrong-error", Harm.WRONG_ERROR, True, "the loader failed with an error that is no declared refusal"
    INCIDENTAL = "incidental", Harm.WRONG_ERROR, True, "no check of the project caught it; a library failed by chance"
    VAGUE = "vague", Harm.WRONG_ERROR, False, "the refusal names neither what is wrong nor the wrong value"
    SKIPPED = "skipped", Harm.UNCHECKED, False, "the case was not run"
    LOADED_UNCHECKED = "loaded-unchecked", Harm.UNCHECKED, False, "it loaded, but its result was not compared"
    REJECTED = "rejected", None, False, "the loader refused it"
    LOADED = "loaded", None, False, "it loaded, with the same result as the valid checkpoint"

    def __new__(cls, word: str, harm: Harm | None = None, is_gap: bool = False, meaning: str = "") -> "Verdict":
        verdict = str.__new__(cls, word)
        verdict._value_, verdict.harm, verdict.is_gap, verdict.meaning = word, harm, is_gap, meaning
        return verdict


GOOD_VERDICTS = tuple(verdict for verdict in Verdict if verdict.harm is None)
BAD_VERDICTS = tuple(verdict for verdict in Verdict if verdict.is_gap)
# These fail a test only when `fail-on` or `extend-fail-on` names them.
OPTIONAL_VERDICTS = tuple(verdict for verdict in Verdict if verdict.harm and not verdict.is_gap)
