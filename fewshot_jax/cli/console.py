"""What every command does: parse its arguments, and print tables.

A command's flags are a dataclass, whose docstrings are its `--help`.
"""

from collections.abc import Iterable
from typing import Any

import tyro

from fewshot_jax.reporting.tables import Table


def parse[Flags](kind: type[Flags], command: str, arguments: list[str], **options: Any) -> Flags:
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.AvoidSubcommands, tyro.conf.DisallowNone)
    return tyro.cli(kind, prog=f"fewshot {command}", args=arguments, config=config, **options)


def print_tables(tables: Iterable[Table]) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # Lines in a pipe stay whole.
    for table in tables:
        console.print(table.for_terminal())
