"""A once step that stops at a chosen point, so that a test can kill, freeze or cancel its worker there.

The portal is a file with a line for each request. It does not deduplicate.
"""

import os
import time
from pathlib import Path

from worker import NotDone, Retry, Workflow

FOLDER = Path(os.environ["FOLDER"])
SETTLE = float(os.environ.get("SETTLE", "0.5"))


def point(name, ctx):
    if os.environ.get("HALT") == name:
        (FOLDER / f"halted-{ctx.workflow}").touch()
        while not (FOLDER / "go").exists():
            time.sleep(0.01)


def submit(state, ctx):
    point("before", ctx)
    with (FOLDER / "portal").open("a") as portal:
        portal.write(f"{ctx.idempotency_key}\n")
    point("accepted", ctx)
    if os.environ.get("HALT") == "reconciler":
        raise TimeoutError("the portal's reply was lost")
    state["receipt"] = "direct"


def find(state, ctx):
    point("reconciler", ctx)
    if ctx.idempotency_key not in (FOLDER / "portal").read_text():
        raise NotDone
    state["receipt"] = "found"


plain, reconciled = Workflow("plain"), Workflow("reconciled")
for flow in (plain, reconciled):
    flow.step(once=True, retry=Retry(backoff=0), timeout=float(os.environ.get("TIMEOUT", "60")))(submit)
    flow.step(name="parse")(lambda state: None)
reconciled.reconcile(submit, settle=SETTLE)(find)
