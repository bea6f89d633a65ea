"""`worker run`."""

import logging
import os
import signal
import sys
from typing import Any

import click

from worker.cli import app as apps
from worker.cli.logs import configure_logging
from worker.cli.options import DURATION, address_options, app_option
from worker.runtime.worker import Worker


@click.command()
@app_option
@address_options
@click.option("--concurrency", type=click.IntRange(1, 100_000), default=16, show_default=True, help="Jobs at a time.")
@click.option(
    "--lease", type=DURATION, default="30s", show_default=True, help="How long before a dead worker's jobs are rescued."
)
@click.option(
    "--grace", type=DURATION, default="25s", show_default=True, help="How long running steps get after SIGTERM."
)
@click.option("--workflow", "workflows", multiple=True, metavar="NAME", help="Serve only this one. Repeatable.")
@click.option("--until-idle", is_flag=True, help="Exit once no job is running anywhere or due within ten seconds.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    envvar="WORKER_LOG_LEVEL",
    help="debug adds a line for each step.",
)
@click.option(
    "--log-error-text/--no-log-error-text",
    default=None,
    help="Log exception texts, which may quote patient data. Default: WORKER_LOG_ERROR_TEXT, or yes.",
)
def run(app: str | None, workflows: tuple[str, ...], until_idle: bool, log_level: str, **settings: Any) -> None:
    """Run the workflows of an app. SIGTERM or Ctrl-C lets running steps end; a second one does not."""
    configure_logging(log_level)
    worker = Worker(apps.load(app, workflows).values(), **settings)
    worker._exits_after_run = True

    def stop(number: int, frame: object) -> None:
        worker.stop(grace=None if worker._stop_at is None else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    worker.run(until_idle=until_idle)
    if worker._shift and worker._shift.parts.hand.strays:
        # The database now says that these steps have stopped, so they must, before any exit handler takes its time.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(0)
