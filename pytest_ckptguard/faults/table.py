"""The catalogue as text, made from the rows that the runs use."""

from collections.abc import Iterator, Sequence

from pytest_ckptguard.faults.catalogue import GROUPS
from pytest_ckptguard.faults.groups import GROUPS as GROUP_TABLE
from pytest_ckptguard.formats.registry import known_formats
from pytest_ckptguard.model import config_fields
from pytest_ckptguard.model.tensor_names import BUFFERS, CAUSAL_MASKS

Rows = Sequence[tuple[str, ...]]


def render_table(markdown: bool = False) -> str:
    """Every fault and variant by group, then the config fields and the buffers that the catalogue knows."""
    render = _markdown if markdown else _plain
    return "\n".join(render(title, heading, rows) for title, heading, rows in _sections())


def _sections() -> Iterator[tuple[str, tuple[str, ...], Rows]]:
    for group, row in GROUP_TABLE.items():
        heading = ("variant", "what differs") if row.is_valid else ("fault", "what is wrong")
        if group in GROUPS:
            title = f"`{group}` (only when named in `groups=`)" if not row.is_default else f"`{group}`"
            yield title, heading, [(f"`{fault.name}`", fault.summary) for fault in GROUPS[group].faults]
        for known in known_formats():
            if rules := known.rules.get(group):
                yield f"`{group}`: {known.name}", heading, [(f"`{rule.name}`", rule.summary) for rule in rules]
    sizes = [(field.meaning, _listed(field.names), _listed(field.always) or "none") for field in config_fields.SIZES]
    yield "Config fields", ("size", "names", "faults where no tensor confirms it"), sizes
    lists = [(field.meaning, _listed(field.names)) for field in config_fields.PER_LAYER]
    yield "Per-layer lists and patterns", ("entries", "names"), lists
    buffers = [("any", _listed(BUFFERS)), ("4", _listed(CAUSAL_MASKS))]
    yield "Known buffers", ("rank", "the name ends with"), buffers


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _markdown(title: str, heading: tuple[str, ...], rows: Rows) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    table = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
    return f"## {title}\n\n{table}"


def _plain(title: str, heading: tuple[str, ...], rows: Rows) -> str:
    width = max(len(row[0].strip("`")) for row in rows)
    lines = [title, *(f"  {row[0].strip('`'):{width}}  {row[1]}" for row in rows)]
    return "\n".join(lines).replace("`", "") + "\n"
