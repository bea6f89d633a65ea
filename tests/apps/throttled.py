"""Workflows for the tests of pauses and limits that need several worker processes."""

import fcntl
import os
import time
from pathlib import Path

from worker import Fail, Limit, Retry, Workflow

FOLDER = Path(os.environ["FOLDER"])

spinning = Workflow("spinning", max_steps=10**9)
spinning.step(name="ping", to="pong")(lambda state: None)
spinning.step(name="pong", to="ping")(lambda state: None)

rated = Workflow("rated")
rated.step(name="before")(lambda state: None)


@rated.step(limit=Limit("portal", rate=8, per=0.5, key=lambda state: state["insurer"]), retry=Retry(backoff=0))
def call(state, ctx):
    if state.get("flaky") and ctx.attempt == 1:
        raise OSError("try again")


exclusive = Workflow("exclusive")


@exclusive.step(limit=Limit("scanner", concurrency=1))
def scan(state, ctx):
    # The kernel's lock is the witness: it is exclusive across processes, and dies with its holder.
    with (FOLDER / "scanner").open("w") as scanner:
        try:
            fcntl.flock(scanner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fail("two at once") from None
        if state.get("hang") and ctx.attempt == 1:
            (FOLDER / "pid.tmp").write_text(str(os.getpid()))
            (FOLDER / "pid.tmp").rename(FOLDER / "holder")
            time.sleep(600)
        time.sleep(0.01)
