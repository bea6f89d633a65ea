"""Logging for the commands that serve: readable on a terminal, JSON elsewhere."""

import json
import logging
import sys
from typing import Any

import structlog

from worker.cli.output import plain


def configure_logging(level: str) -> None:
    """An application that configures structlog itself, on import, has the last word."""
    if sys.stderr.isatty():
        style: list[Any] = [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            _tame,
            structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=structlog.dev.plain_traceback),
        ]
    else:
        style = [structlog.processors.TimeStamper("iso"), structlog.processors.format_exc_info, _as_json]
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, structlog.processors.add_log_level, *style],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # The worker reports connection trouble itself.


def _tame(logger: object, method: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(value) if isinstance(value, str) else value for name, value in fields.items()}


def _as_json(logger: object, method: str, fields: dict[str, Any]) -> str:
    return json.dumps(fields, default=repr)
