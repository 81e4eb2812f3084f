"""The catalogue as text, made from the rows that the runs use."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_ckptguard.checkpoints.faults import config_values
from pytest_ckptguard.checkpoints.faults.case import (
    Fault,
)
from pytest_ckptguard.checkpoints.faults.catalogue import sections_of
from pytest_ckptguard.checkpoints.faults.groups import GROUPS, Compared, Group
from pytest_ckptguard.checkpoints.model import config_fields
from pytest_ckptguard.checkpoints.model.tensor_names import BUFFERS, CAUSAL_MASKS
from pytest_ckptguard.formats.base import Rule
from pytest_ckptguard.formats.registry import known_formats

Rows = Sequence[tuple[str, ...]]


def render_table(markdown: bool = False) -> str:
    """Every fault and variant by group, then the config fields and the buffers that the catalogue knows."""
    render = _markdown if markdown else _plain
    return "\n".join(render(title, heading, rows) for title, heading, rows in _sections())


def faults_of(group: str) -> list[Fault]:
    """The faults of a group that apply to every format."""
    return list(dict.fromkeys(fault for section in sections_of(group) for fault in section.faults))


def _sections() -> Iterator[tuple[str, tuple[str, ...], Rows]]:
    for name, group in GROUPS.items():
        heading = ("variant", "what differs") if group.is_valid else ("fault", "what is wrong")
        also = ", or in a test that takes `token_ids`" if group.compared is Compared.WITH_REFERENCE else ""
        note = "" if group.is_default else f" (only when named in `groups=`{also})"
        if faults_of(name):
            yield f"`{name}`{note}", heading, _rows(faults_of(name))
        yield from ((f"`{name}`: {formats}{note}", heading, rows) for rows, formats in _format_rows(group).items())
    sizes = [(field.meaning, _listed(field.names), _listed(field.always) or "none") for field in config_fields.SIZES]
    yield "Config fields", ("size", "names", "faults where no tensor confirms it"), sizes
    lists = [(field.meaning, _listed(field.names)) for field in config_fields.PER_LAYER]
    yield "Per-layer lists and patterns", ("entries", "names"), lists
    values = [(meaning, _listed(keys)) for meaning, keys in config_values.FIELDS.items()]
    yield "Fields of `config-values`", ("value", "names"), values
    buffers = [("any", _listed(BUFFERS)), ("4", _listed(CAUSAL_MASKS))]
    yield "Known buffers", ("rank", "the name ends with"), buffers


def _format_rows(group: Group) -> dict[Rows, str]:
    """The rules of each format, with its name. Formats that have the same rules share one table."""
    tables: dict[Rows, str] = {}
    for known in known_formats():
        rows = _rows(known.rules.get(group.name, ()))
        if rows:
            tables[rows] = f"{tables[rows]}, {known.name}" if rows in tables else known.name
    return tables


def _rows(faults: Iterable[Fault | Rule]) -> Rows:
    return tuple((f"`{fault.name}`", fault.summary, fault.published_by) for fault in faults)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _markdown(title: str, heading: tuple[str, ...], rows: Rows) -> str:
    lines = [heading, ("---",) * len(heading), *(row[: len(heading)] for row in rows)]
    table = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
    return f"## {title}\n\n{table}"


def _plain(title: str, heading: tuple[str, ...], rows: Rows) -> str:
    width = max(len(row[0].strip("`")) for row in rows)
    lines = [title]
    for row in rows:
        name, text = row[:2]
        published = f". Published by: {row[-1]}" if len(row) > len(heading) and row[-1] else ""
        lines.append(f"  {name.strip('`'):{width}}  {text}{published}")
    return "\n".join(lines).replace("`", "") + "\n"
