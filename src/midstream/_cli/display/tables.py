"""Lists in columns."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from midstream import Gadget
from midstream._cli.text import visible


def gadget_rows(gadgets: Iterable[Gadget]) -> list[tuple[str, str]]:
    return [(gadget.name, gadget.description.partition("\n")[0]) for gadget in gadgets]


def columns(rows: Iterable[Sequence[str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for first, *others in rows:
        table.add_row(
            Text(visible(first), "bold"), *(Text(visible(cell), overflow="fold") for cell in others)
        )
    table.columns[0].no_wrap = True
    return table
