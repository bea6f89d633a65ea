"""`worker sql`: prints SQL for a person to read and run."""

import click

from worker.cli.graph import find_graph
from worker.cli.options import app_option, with_client
from worker.cli.roles import roles
from worker.client import Client
from worker.store.typed_view import view_sql


@click.group()
def sql() -> None:
    """Print SQL to read, and to run with psql."""


sql.add_command(roles)


@sql.command()
@with_client
@click.argument("workflow")
@click.option("--name", help="The view's name. Default: WORKFLOW_jobs.")
@app_option
def view(client: Client, workflow: str, name: str | None, app: str | None) -> None:
    """Print a view of the jobs of WORKFLOW, with the fields of its state as typed columns."""
    click.echo(view_sql(find_graph(client, workflow, app), client._address.schema, name or f"{workflow}_jobs"))
