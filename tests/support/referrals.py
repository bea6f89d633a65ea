"""An app for the tests of the commands. The field `mode` says how a job misbehaves."""

from dataclasses import dataclass, field
from datetime import date

from worker import END, Child, Fail, Goto, Limit, Retry, Workflow


@dataclass
class Referral:
    patient: str
    mode: str = "plain"
    visits: int = 0
    born: date | None = None
    receipt: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Decision:
    approved: bool


referral = Workflow("referral", state=Referral, subject=lambda state: state.patient)


@referral.step(to=["approve", "submit"], retry=Retry(attempts=2, backoff=0.01))
def prepare(state, ctx):
    if state.mode == "bug":
        raise ValueError("no such code")
    with ctx.tool("lookup", attach={"register": "insurers"}):
        state.visits += 1
    state.notes.append("prepared")
    return "approve" if state.mode == "ask" else "submit"


@referral.wait(to=["submit", "approve"], timeout=2 * 86400, on_timeout="submit")
def approve(state, decision: Decision):
    return "submit" if decision.approved else "approve"


@referral.step(to=["archive", END], once=True, limit=Limit("portal", rate=1000, per=60))
def submit(state):
    if state.mode == "doubt":
        raise TimeoutError("the portal gave no answer")
    state.receipt = "R-1"
    return "archive"


@referral.step(to=END)
def archive(state):
    if state.mode == "full":
        raise Fail("the archive is full")


batch = Workflow("batch")


@batch.step
def fan_out(state):
    return Goto(children=[Child(referral, Referral(f"patient-{n}", state.get("mode", "plain"))) for n in range(2)])


@batch.step
def gather(state):
    state["gathered"] = True


@batch.schedule("30 2 1 1 *", timezone="Europe/Amsterdam")
def new_year(tick):
    return {}
