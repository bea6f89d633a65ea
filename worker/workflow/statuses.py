"""Where a job can stand, and how an attempt can end."""

from typing import Literal, get_args

Status = Literal["queued", "scheduled", "running", "waiting", "in_doubt", "succeeded", "failed", "cancelled"]

STATUSES: tuple[Status, ...] = get_args(Status)
ATTEMPT_KINDS = ("succeeded", "failed", "lost", "interrupted")
