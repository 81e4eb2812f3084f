"""Keep a person's edits, and the proposals that they accepted, when a contract is learned again.

The key ``learned`` holds a short digest of each entry as ``learn`` last wrote it. That tells an entry that was edited
from one that is only out of date, with no second copy of the contract. A digest after a plus is that of a proposal
that was accepted as it stood.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.learn.entries import names_in
from pytest_ckptguard.validator.contract_format import PROPOSED_SECTIONS

Place = tuple[str, ...]
Entries = dict[Place, Any]
_DIGEST = 5  # characters for an entry's place, and as many for its value
_GONE: Any = object()
_PROPOSED = "proposed"


@dataclass
class Merged:
    """The contract to write, and what its owner should know of it. Each list has the names of entries."""

    document: Json = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)  # the edits
    conflicts: list[str] = field(default_factory=list)  # the edits that contradict what is learned now
    outdated: list[str] = field(default_factory=list)  # accepted, and no longer what is proposed
    demoted: list[str] = field(default_factory=list)  # rules before, and now proposals
    dropped: list[str] = field(default_factory=list)  # roles before, and now not even proposed


class _Stored:
    """The entries of a contract as it is stored, and who wrote each of them."""

    def __init__(self, document: Json | None) -> None:
        self.entries = dict(_entries(document)) if document else {}
        self.tokens = (document or {}).get("learned", "").split()
        self._learned = {token[:_DIGEST]: token[_DIGEST:] for token in self.tokens if token[0] != "+"}

    def learned(self, place: Place) -> str | None:
        """The digest of what ``learn`` last wrote at the place."""
        return self._learned.get(_digest(place) or "")

    def is_accepted(self, place: Place) -> bool:
        return place in self.entries and f"+{_token(place, self.entries[place])}" in self.tokens

    def is_edited(self, place: Place) -> bool:
        return _digest(self.entries.get(place, _GONE)) != self.learned(place) and not self.is_accepted(place)


def merge(learned: Json, existing: Json | None, keep_outdated: bool = True) -> Merged:
    """Take each entry from ``learned``, unless a person has changed, added, removed or accepted it in ``existing``."""
    new, stored, merged = dict(_entries(learned)), _Stored(existing), Merged()
    entries: Entries = {}
    accepted: Entries = {}
    for place in dict.fromkeys(map(_rule_place, [*new, *stored.entries])):
        proposal = _proposal_place(place)
        theirs, ours, proposed = stored.entries.get(place, _GONE), new.get(place, _GONE), new.get(proposal, _GONE)
        guess = _applied(place, ours, proposed)
        entries[place], entries[proposal] = ours, _merged_proposal(proposal, stored, proposed, merged)
        if theirs == ours and (theirs is not _GONE or guess is _GONE):
            continue
        if stored.is_edited(place):
            entries[place], entries[proposal] = theirs, _GONE
            latest = _digest(ours if proposed is _GONE else proposed)
            is_news = theirs != guess and latest != (stored.learned(proposal) or stored.learned(place))
            _note_edit(merged, place, theirs, guess, is_news)
        elif stored.is_accepted(place) and theirs == guess:
            entries[place] = accepted[place] = theirs
        elif stored.is_accepted(place) and (ours is _GONE or proposed is not _GONE):
            merged.outdated.append(_name(place))
            if keep_outdated:
                entries[place] = accepted[place] = theirs
        elif theirs is not _GONE and ours is _GONE and proposed is not _GONE:
            merged.demoted.append(_name(place))
        elif guess is _GONE and place[2:3] == ("tensors",):
            merged.dropped.append(_name(place))
    entries = {place: value for place, value in entries.items() if value is not _GONE}
    new |= _add_supports(entries, stored.entries, [place for place in entries if entries[place] != new.get(place)])
    tokens = [_token(*entry) for entry in new.items()] + [f"+{_token(*entry)}" for entry in accepted.items()]
    merged.document = _document(learned, entries, tokens)
    return merged


def accept(existing: Json) -> Merged:
    """Turn each proposal into a rule, unless a person has since edited the rule that it would replace."""
    stored, merged = _Stored(existing), Merged()
    entries = {place: value for place, value in stored.entries.items() if place == _rule_place(place)}
    tokens = list(stored.tokens)
    for proposal in [place for place in stored.entries if place not in entries]:
        place = _rule_place(proposal)
        is_edited = bool(stored.tokens) and stored.is_edited(place)
        if is_edited and place[2] != "rules":
            merged.kept.append(_name(place))
            continue
        entries[place] = _applied(place, entries.get(place, _GONE), stored.entries[proposal])
        if not is_edited and not stored.is_edited(proposal):
            tokens.append(f"+{_token(place, entries[place])}")
    merged.document = existing if entries == stored.entries else _document(existing, entries, tokens)
    return merged


def _merged_proposal(place: Place, stored: _Stored, ours: Any, merged: Merged) -> Any:
    """A proposal stays edited. One that was deleted or accepted comes back only when something else is proposed."""
    theirs, is_news = stored.entries.get(place, _GONE), _digest(ours) != stored.learned(place)
    if theirs is _GONE:
        return ours if is_news else _GONE
    if theirs == ours or not stored.is_edited(place):
        return ours
    _note_edit(merged, place, theirs, ours, is_news)
    return theirs


def _note_edit(merged: Merged, place: Place, theirs: Any, ours: Any, is_conflict: bool) -> None:
    if is_conflict:
        merged.conflicts.append(
            f"{_name(place)}\n  yours, which stays: {_shown(theirs)}\n  learned now: {_shown(ours)}"
        )
    else:
        merged.kept.append(_name(place))


def _add_supports(entries: Entries, earlier: Entries, owned: list[Place]) -> Entries:
    """Declare what a person's own rules refer to and is only proposed now, but without the checks of its own."""
    supports: Entries = {}
    pending = [place for place in owned if len(place) > 2 and place[2] in PROPOSED_SECTIONS]
    while pending:
        place = pending.pop()
        known = earlier | {_rule_place(each): value for each, value in entries.items()}
        for other in _referred_to(place, entries[place], [each for each in known if each[:2] == place[:2]]):
            if other not in entries:
                entries[other] = supports[other] = _without_checks(other[2], known[other])
                pending.append(other)
    return supports


def _referred_to(place: Place, entry: Any, others: list[Place]) -> Iterator[Place]:
    section, names = place[2], names_in(*_formulas(entry)) if place[2] != "assumes" else []
    for other in (other for other in others if len(other) == 4):
        is_counted = section == "counts" and other[3].startswith(place[3])
        is_partner = section == "tensors" and other[3] == entry.get("needed_with")
        if (
            (other[2] in ("fields", "terms") and other[3] in names)
            or (other[2] == "tensors" and (is_counted or is_partner))
            or (other[2] == "assumes" and section in ("tensors", "counts", "rules"))
        ):
            yield other


def _formulas(entry: Any) -> Iterator[str]:
    if isinstance(entry, str):
        yield entry
    elif isinstance(entry, list):
        yield from (text for item in entry for text in _formulas(item))
    elif isinstance(entry, dict):
        keys = ("shape", "when", "default", "if_null", "length")
        yield from _formulas([*map(entry.get, keys), *entry.get("tied_to", {}).values()])


def _without_checks(section: str, entry: Any) -> Any:
    if section == "fields":
        plain = {key: value for key, value in entry.items() if key not in ("min", "length", "closed")}
        return plain | {"type": "number"} if entry["type"] == "size" else plain
    return {"shape": None, "required": False} if section == "tensors" else entry


def _applied(place: Place, rule: Any, proposal: Any) -> Any:
    """What a place holds once its proposal is accepted."""
    if proposal is _GONE:
        return rule
    return list(dict.fromkeys(rule + proposal)) if place[2] == "rules" and rule is not _GONE else proposal


def _rule_place(place: Place) -> Place:
    """Where the entry lies once it is accepted."""
    is_proposal = place[2:3] == (_PROPOSED,) and place[3] in PROPOSED_SECTIONS
    return place[:2] + place[3:] if is_proposal else place


def _proposal_place(place: Place) -> Place:
    """Where a proposal for this entry lies. What cannot be proposed gets a place that no contract has."""
    proposal = (*place[:2], _PROPOSED, *place[2:])
    return proposal if len(place) > 2 and place[2] in PROPOSED_SECTIONS else (*proposal, "")


def _entries(document: Json) -> Iterator[tuple[Place, Any]]:
    """The smallest parts that are kept or replaced as a whole: a field, a tensor, a count, or a key of a model."""
    if "note" in document:
        yield ("note",), document["note"]
    for name, model in document["models"].items():
        yield from _sections(model, ("models", name))


def _sections(model: Json, place: Place) -> Iterator[tuple[Place, Any]]:
    for section, content in model.items():
        if section == _PROPOSED:
            yield from _sections(content, (*place, section))
        elif isinstance(content, dict):
            yield from (((*place, section, key), entry) for key, entry in content.items())
        else:
            yield (*place, section), content


def _document(model: Json, entries: Entries, tokens: list[str]) -> Json:
    document: Json = {"format": model["format"], "version": model["version"]}
    for place in sorted(entries, key=lambda place: place[2:3] == (_PROPOSED,)):
        parent = document
        for key in place[:-1]:
            parent = parent.setdefault(key, {})
        parent[place[-1]] = entries[place]
    return document | {"learned": " ".join(sorted(tokens))}


def _token(place: Place, value: Any) -> str:
    return f"{_digest(place)}{_digest(value)}"


def _digest(value: Any) -> str | None:
    return None if value is _GONE else hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST]


def _name(place: Place) -> str:
    return " > ".join(place[1:] or place)


def _shown(value: Any) -> str:
    return "no such entry" if value is _GONE else json.dumps(value)
