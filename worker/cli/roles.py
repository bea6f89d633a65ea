"""`worker sql roles`."""

import click

from worker.cli.options import with_client
from worker.client import Client
from worker.store.roles import PREFIX, roles_sql

_HEADER = """\
-- Four roles that cannot log in. Give each login one of them: grant {prefix}worker to LOGIN;
-- Run this with "psql -v ON_ERROR_STOP=1 -f" as the schema's owner, and again after each "worker migrate".
-- Making the roles needs CREATEROLE. Roles that exist are kept, so an administrator can make them beforehand.
"""


@click.command()
@with_client
@click.option("--prefix", default=PREFIX, show_default=True, help="What the roles' names start with.")
def roles(client: Client, prefix: str) -> None:
    """Print SQL that grants a worker, a producer, an operator and an auditor the least they need."""
    sql = roles_sql(schema=client._address.schema, prefix=prefix)
    click.echo(f"{_HEADER.format(prefix=prefix)}\nbegin;\n\n{sql}\ncommit;")
