"""Write a report in the format that its suffix names, and recognise one that was written earlier."""

import json
import re
from pathlib import Path

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.reports.json_report import render_json
from pytest_ckptguard.reports.markdown import render_markdown
from pytest_ckptguard.support.files import decode_text, write_atomically
from pytest_ckptguard.support.results import Run

SUFFIXES = (".json", ".md", ".html")
_HEADLINE = r"(No checkpoint (case was judged|test ran)|[\d,]+ cases? in [\d,]+ (of [\d,]+ )?famil(y|ies))"
_MARKDOWN = re.compile(rf"## ckptguard\s+{_HEADLINE}\.\s")
_PAGE = re.compile(rf"<!doctype html>\s*<html.{{0,400}}<title>ckptguard: {_HEADLINE}</title>", re.DOTALL)
_JSON_KEYS = {"version", "complete", "items", "guard", "cases", "problems"}


def is_report(data: bytes) -> bool:
    """Tell whether a file's content is a report of ours, in any format."""
    try:
        text = decode_text(data)
        if text.startswith("{"):
            return bool(json.loads(text).keys() >= _JSON_KEYS)
    except (ValueError, RecursionError):
        return False
    return bool(_MARKDOWN.match(text) or _PAGE.match(text))


def write_report(run: Run, path: Path) -> None:
    text = _render(run, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode("utf-8"))
    except OSError as error:
        raise CkptguardError(f"{path}: the report cannot be written: {error.strerror or error}") from None


def _render(run: Run, path: Path) -> str:
    match path.suffix.lower():
        case ".json":
            return render_json(run)
        case ".md":
            return render_markdown(run)
        case ".html":
            from pytest_ckptguard.reports.page import render_page  # only the page needs jinja2

            return render_page(run)
    raise CkptguardError(f"{path}: a report's name must end in one of {', '.join(SUFFIXES)}")
