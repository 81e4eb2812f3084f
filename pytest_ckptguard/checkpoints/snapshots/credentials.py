"""Take credentials out of what a snapshot records, since a snapshot is committed.

A credential is known by its key, as ``hub_token`` is, or by its form, as the password of a URL is. Model configs are
full of look-alikes, which stay: ``bos_token``, ``cond_stage_key``, or the word "password" in a vocabulary.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from pytest_ckptguard.formats.layout import YAML_SUFFIXES
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.validator import MalformedCheckpoint
from pytest_ckptguard.validator.json_text import parse_json

# Keys are matched in snake case.
_GRANTS = "api|access|secret|private|auth|oauth|account|licen[cs]e|encryption|signing|ssh|client|subscription|refresh"
_SERVICES = "hf|hub|hugging_?face|wandb|comet|neptune|openai|anthropic|aws|azure|gcp|github|gitlab|kaggle|slack"
_SECRET_KEY = re.compile(
    r"(pass(word|wd|phrase)s?|(?<![a-z])(pwd|secrets?|credentials?|authorization|bearer|cookies?|webhook|connection_string)"
    rf"|(?<![a-z])({_GRANTS}|{_SERVICES})_?(key|token|secret)s?|(?<![a-z])token_({_SERVICES}))(?![a-z])"
    r"|(?<![a-z])(auth|creds|pat|dsn|sig|amz_signature|goog_signature|(db|user|smtp|proxy)_pass)$"
)
_SPECIAL_TOKEN_KEY = re.compile(
    r"(?<![a-z])([be]o[a-z]{1,2}|unk|pad|sep|cls|mask|blank|start|end|stop|special|delimiter|prefix|middle|suffix"
    r"|image|video|audio|vision|lang|language|task|placeholder|instance|class|trigger|newline|global)_token$"
)
_SPECIAL_TOKEN = re.compile(r".{0,5}|\s*[<\[].*[>\]|]\s*|.*[^\x00-\x7f].*", re.DOTALL)
_NAME = re.compile(r"\D*|[A-Za-z0-9]{1,10}([._/ ][A-Za-z0-9]{1,10})*")  # of a field or a tensor
_VOCABULARY_KEYS = ("vocab", "merges")

_KNOWN_FORMS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/api/webhooks/)[\w/-]+"
    r"|\b((hf_|api_org_|gh[pousr]_)[A-Za-z0-9]{30,}|(sk-|glpat-|github_pat_|xox[abprs]-|AIza)(?=[\w-]*\d)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|Bearer (?=\S*\d)[\w.~+/=-]{8,})",
    re.DOTALL,
)
_FLAG = re.compile(r"--[\w-]+")
_ASSIGNMENT = re.compile(
    r"(?P<line>^[ \t#;-]*(export )?[\"']?)?(?<![\w.-])(?P<key>[\w.-]+)[\"']?\]?[ \t]*[:=](?!=)[ \t]*"
    r"|(?<![^\s\"'])(?P<flag>--[\w-]+)([\"'],[ \t]*|[ \t]+)(?![\"']?-)",
    re.MULTILINE,
)
_QUOTED = re.compile(r"(\"\"\"|'''|\"|')(?P<value>(\\.|[^\\])*?)\1", re.DOTALL)
_WORD = re.compile(r"(?P<value>[^\s,;&\"')}]+)")
_NO_VALUE = re.compile(r"(true|false|yes|no|null|none|~|\[\]|\{\}|[|>]-?|),?(\s+#.*)?", re.IGNORECASE)


class _AnyTagLoader(yaml.SafeLoader):
    """Reads a node with an unknown tag, such as `!!python/tuple`, as plain data."""

    def construct_plain(self, _: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_AnyTagLoader.add_multi_constructor("", _AnyTagLoader.construct_plain)


class Scrubber:
    """Returns values and texts without their credentials. ``removed`` names each that it took out."""

    def __init__(self) -> None:
        self.removed: list[str] = []
        self._secrets: list[str] = []  # the values that were dropped

    def drops(self, key: str, value: Any, parent: str = "") -> bool:
        """Tell whether a member of a mapping is a credential, and note it if so. ``parent`` is the mapping's key."""
        is_dropped = _is_credential(key, value) or (key.lower() == "key" and _is_credential(f"{parent}_key", value))
        is_dropped |= (
            parent.lower() in ("tokens", "keys")
            and bool(re.fullmatch(_SERVICES, key.lower()))
            and isinstance(value, str)
        )
        if is_dropped:
            self.removed.append(key)
            self._secrets += _strings_in(value)
        return is_dropped

    def value(self, value: Any, key: str = "") -> Any:
        """Return what JSON or YAML holds, without the members that are credentials. A list keeps its length."""
        if isinstance(value, str):
            return self.file(value, ".json" if value.lstrip().startswith(("{", "[")) else "", is_value=True)
        if key in _VOCABULARY_KEYS and isinstance(value, list):
            return value
        if isinstance(value, list):
            return [self._item(item, before) for before, item in zip([None, *value], value, strict=False)]
        if not isinstance(value, dict):
            return value
        is_table = len(value) > 1 and all(type(member) is int for member in value.values())  # words and their ids
        # Environment variables are often listed as {"name": ..., "value": ...}.
        keys = {"value": str(value["name"])} if "name" in value else {}
        return {
            self._by_form(name) if isinstance(name, str) else name: self.value(member, str(name))
            for name, member in value.items()
            if is_table or not self.drops(keys.get(name, str(name)), member, key)
        }

    def file(self, text: str, name: str, is_value: bool = False) -> str:
        """Return the text of a file. It is written anew only if it has a credential."""
        count, name = len(self.removed), name.lower()
        if name.endswith(".json"):
            with suppress(MalformedCheckpoint):  # with comments or a repeated key, it is searched as any text is
                document = self.value(parse_json(text, name))
                if len(self.removed) == count:
                    return text
                return json.dumps(document) if is_value else json.dumps(document, indent=2) + "\n"
        elif name.endswith(YAML_SUFFIXES):
            with suppress(yaml.YAMLError, ValueError, RecursionError):  # likewise, if it is damaged
                text = self._yaml(text)
        is_code = name.endswith(".py") or "{%" in text  # a chat template is Jinja
        return self._by_key(self._by_form(text), is_code)

    def _yaml(self, text: str) -> str:
        count, known = len(self.removed), len(self._secrets)
        documents = [self.value(document) for document in yaml.load_all(text, _AnyTagLoader)]
        if len(self.removed) == count:
            return text
        if not any(isinstance(token, yaml.TagToken) for token in yaml.scan(text)):
            return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True)
        for secret in self._secrets[known:]:  # written anew, it would lose its tags
            text = re.sub(rf"(?<![\w.-]){re.escape(secret)}(?![\w.:-])", "", text)
        return text

    def _item(self, item: Any, before: Any) -> Any:
        is_argument = isinstance(item, str) and not item.startswith("-") and _FLAG.fullmatch(str(before))
        return "" if is_argument and self.drops(before, item) else self.value(item)

    def _by_form(self, text: str) -> str:
        without_logins = hide_passwords(text, mask="")
        if without_logins != text:
            self.removed.append("the login of a URL")
        text, count = _KNOWN_FORMS.subn("", without_logins)
        if count:
            self.removed.append("an access token or a private key")
        return text

    def _by_key(self, text: str, is_code: bool) -> str:
        """Empty the value of each credential that is written as ``key=value``, ``key: value`` or ``--key value``."""
        kept, position = [], 0
        for assignment in _ASSIGNMENT.finditer(text):
            key = assignment["key"] or assignment["flag"]
            if assignment.start() < position or not _may_be_credential(key):
                continue
            # In code, a value without quotes is an expression.
            found = _QUOTED.match(text, assignment.end()) or (None if is_code else _bare_value(text, assignment))
            if found and self.drops(key, _literal(found["value"])):
                kept.append(text[position : found.start("value")])
                position = found.end("value")
        return "".join(kept) + text[position:]


def _bare_value(text: str, assignment: re.Match[str]) -> re.Match[str] | None:
    """Match a word, or for a key that begins its line the rest of that line and the lines indented below it."""
    if assignment["line"] is None:
        return _WORD.match(text, assignment.end())
    indent = len(assignment["line"])
    return re.compile(rf"(?P<value>[^\r\n]*(\r?\n([ \t]{{{indent + 1},}}|[ \t]{{{indent}}}- )[^\r\n]*)*)").match(
        text, assignment.end()
    )


def _literal(text: str) -> Any:
    """Return None for a text that stands for no value or a switch, and a number for digits."""
    if _NO_VALUE.fullmatch(text.strip()) or not re.search(r"\w", text):
        return None
    number = re.fullmatch(r"(\d{1,18})(\.\d*)?,?(\s+#.*)?", text.strip())
    return int(number[1]) if number else re.sub(r"\s+#.*", "", text)


def _snake_case(key: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)
    return "_".join(words).lower()


def _may_be_credential(key: str) -> bool:
    key = _snake_case(key)
    return bool(_SECRET_KEY.search(key)) or key.endswith(("token", "key"))


def _is_credential(key: str, value: Any) -> bool:
    if not _may_be_credential(key):
        return False
    key, texts = _snake_case(key), list(filter(None, _strings_in(value)))
    secret = _SECRET_KEY.search(key)
    if secret:
        # A number is a PIN under `password`, and a size under `secret_length`.
        return bool(texts) or (type(value) is int and value >= 1000 and secret.end() == len(key))
    if key.endswith("token"):
        return bool(texts) and not _SPECIAL_TOKEN_KEY.search(key) and not any(map(_SPECIAL_TOKEN.fullmatch, texts))
    return isinstance(value, str) and not _NAME.fullmatch(value)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(member)
