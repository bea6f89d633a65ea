"""`make chaos`."""

import logging
import os
import signal
import time

import click
import psycopg

from chaos.checker import Evidence, check
from chaos.storm import plan, storm


@click.command()
@click.option("--seed", default=1, show_default=True, help="Decides the faults, the requests and the answers.")
@click.option("--jobs", type=click.IntRange(1), default=10_000, show_default=True)
@click.option("--faults", type=click.IntRange(0), default=200, show_default=True)
@click.option("--workers", type=click.IntRange(1, 16), default=4, show_default=True)
def main(seed, jobs, faults, workers):
    """Run prior-authorisation jobs through a storm of faults, then check the log against the portals."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # It warns of each connection that a crash takes.
    began = time.monotonic()
    with storm(seed, workers=workers) as made:
        made.run(jobs, plan(seed, faults), report=lambda line: click.echo(line, err=True))
        seconds = time.monotonic() - began
        with psycopg.connect(made.server.url) as connection:
            connection.execute("analyze")  # A crash forgets that the tables need it.
            evidence = Evidence(connection, made.clinic.sent, list(made.standins.calls))
            findings = check(evidence) | {"no worker ended unasked or stood still": made.surprises}
            click.echo(
                f"\nSeed {seed}: {len(evidence.sent):,} jobs and {made.struck.total()} faults on {workers} workers, "
                f"in {seconds:.0f} s "
                f"(PostgreSQL {connection.info.server_version // 10000}, fsync on, {os.cpu_count()} cores)"
            )
            summarise(evidence, made.struck)
    for name, problems in findings.items():
        click.echo(f"{'FAILED' if problems else 'ok':9}{name}{f' ({len(problems):,} times)' if problems else ''}")
        for problem in problems[:10]:
            click.echo(f"{'':11}{problem}")
    raise SystemExit(1 if any(findings.values()) else 0)


def summarise(evidence, struck):
    def line(title, counts):
        click.echo(f"{title:9}{', '.join(f'{count:,} {name}' for name, count in counts) or 'none'}")

    line("Faults", sorted(struck.items()))
    line("Jobs", evidence.rows("select status, count(*) from worker.jobs group by 1 order by 2 desc"))
    outcomes = "select state ->> 'outcome', count(*) from worker.jobs where status = 'succeeded' group by 1 order by 1"
    line("Outcomes", evidence.rows(outcomes))
    kinds = "select kind, count(*) from worker.job_events where kind = any(%s) group by 1 order by 2 desc"
    line("Attempts", evidence.rows(kinds, ["succeeded", "failed", "lost", "interrupted"]))
    settled = """select 'reconciled as ' || outcome, count(*) from worker.job_events
                 where kind = 'reconciled' and outcome <> 'unknown' group by 1 order by 1"""
    line("Doubts", [*evidence.rows(settled), *evidence.rows(kinds, ["late"])])
    submitted = [caller.job_id for caller in evidence.accepted("submit")]
    line(
        "Portals",
        [("calls", len(evidence.calls)), ("submissions", len(submitted)), ("jobs submitted", len(set(submitted)))],
    )
    for status, step, error, count in evidence.rows(
        "select status, step_id, error, count(*) from worker.jobs where status <> 'succeeded' group by 1, 2, 3"
    ):
        click.echo(f"Stopped  {count:,} {status} at {step}: {error}")


main()
