"""Prints rows as a table or as JSON."""

import json
from collections.abc import Mapping, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_report(rows: Sequence[Mapping[str, object]], output: str) -> None:
    if output == "json":
        click.echo(json.dumps(rows, indent=2))
        return
    headings = (key.replace("_", " ").upper() for row in rows[:1] for key in row)
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(value)) for value in row.values()))
    # Wide enough that no UUID is ever cut short.
    Console(width=1000).print(table)
