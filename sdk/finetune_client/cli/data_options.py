"""The options that say how a data file is laid out."""

from collections.abc import Callable

import click


def _parse_columns(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, int | str]:
    columns: dict[str, int | str] = {}
    for pair in pairs:
        role, _equals, column = pair.partition("=")
        if not role or not column:
            raise click.BadParameter(f"{pair!r} is not of the form ROLE=COLUMN")
        columns[role] = int(column) if column.isdecimal() else column
    return columns


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    columns = click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=COLUMN",
        callback=_parse_columns,
        help="A column by name or by position from 0, as in data.columns: text=3, question=query.",
    )
    header = click.option(
        "--header/--no-header", default=None, help="Whether a CSV or TSV file has a row of column names."
    )
    return columns(header(command))
