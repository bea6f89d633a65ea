"""The options that say how to read a file of states."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from worker.errors import InvalidInput
from worker.importing import Options
from worker.importing.source import CHOICES

_OPTIONS = [
    click.option(
        "--format", type=click.Choice(CHOICES["format"]), help="The file's format. Default: by how it begins."
    ),
    click.option("--encoding", metavar="NAME", default=Options.encoding, help="Such as cp1252. Default: UTF-8."),
    click.option(
        "--delimiter", metavar="CHAR", help="Between CSV cells: a character or 'tab'. Default: by the header."
    ),
    click.option("--date-order", type=click.Choice(CHOICES["date_order"]), help="How to read 03-04-2026."),
    click.option("--decimal", type=click.Choice(CHOICES["decimal"]), help="The decimal mark: how to read 1.234."),
    click.option("--timezone", metavar="ZONE", help="The zone of times that have none, such as Europe/Amsterdam."),
    click.option("--header-row", metavar="N", type=click.IntRange(1, 10_000), help="The row of the CSV header."),
    click.option("--ignore-column", metavar="NAME", multiple=True, help="A CSV column to leave out. Repeatable."),
]


def file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which receives them as one keyword argument, `reading`."""

    @functools.wraps(command)
    def with_reading(*args: Any, **kwargs: Any) -> Any:
        given = {field.name: kwargs.pop(field.name) for field in dataclasses.fields(Options)}
        if given["delimiter"] in ("tab", r"\t"):
            given["delimiter"] = "\t"
        try:
            reading = Options(**given)
        except InvalidInput as error:
            raise click.UsageError(str(error)) from None
        return command(*args, reading=reading, **kwargs)

    decorated: Callable[..., Any] = with_reading
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
