"""Write a report in the format that its suffix names."""

from pathlib import Path

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.reports.json_report import render_json
from pytest_ckptguard.reports.markdown import render_markdown
from pytest_ckptguard.support.files import write_atomically
from pytest_ckptguard.support.results import Run

SUFFIXES = (".json", ".md", ".html")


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
