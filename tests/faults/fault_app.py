"""Workflows for fault tests. Each start is marked in a file, which is evidence that owes nothing to the database."""

import asyncio
import ctypes
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

from worker import Retry, Workflow


@dataclass
class State:
    folder: str
    mode: str = "quick"
    seconds: int = 0
    trail: list[str] = field(default_factory=list)
    pid: int = 0


def mark(state, ctx):
    # Not pathlib: it interns each part anew, so Python rebuilds that table, and each thread's heap grows by its size.
    with open(f"{state.folder}/starts", "a") as starts:  # noqa: PTH123
        starts.write(f"{ctx.job_id} {ctx.step} {os.getpid()}\n")
    state.trail.append(ctx.step)


def await_gate(state):
    while not any(Path(state.folder, name).exists() for name in ("open", f"open-{os.getpid()}")):
        time.sleep(0.02)


def behave(state):
    state.pid = os.getpid()
    if state.mode == "gate, after a fork" and not Path(state.folder, "forked").exists():
        if (child := os.fork()) == 0:
            os.setsid()  # Otherwise it would be killed with its worker.
            time.sleep(100)
            os._exit(0)
        Path(state.folder, "forked").write_text(str(child))
    if state.mode.startswith("gate"):
        await_gate(state)
    if state.mode == "gate, then raise" and not Path(state.folder, "open").exists():
        raise OSError("the portal hung up")
    while state.mode == "gate, then compute" and Path(state.folder, "open").exists():
        sum(n * n for n in range(300_000))  # Longer than Python lets a thread keep the GIL.
    if state.mode == "spin":
        while not Path(state.folder, "open").exists():
            sum(n * n for n in range(10_000))
    if state.mode == "hold the GIL":  # for so many seconds, or until someone opens the pipe
        library, pipe = ctypes.PyDLL(None), Path(state.folder, "pipe")
        if state.seconds:
            library.sleep(state.seconds)
        else:
            library.open(bytes(pipe), os.O_RDONLY)
    if state.mode == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


line = Workflow("line", state=State)


@line.step
def first(state, ctx):
    mark(state, ctx)


@line.step(retry=Retry(attempts=1))
def middle(state, ctx):
    mark(state, ctx)
    behave(state)


@line.step
async def last(state, ctx):
    mark(state, ctx)


on_loop = Workflow("on_loop", state=State)


@on_loop.step(retry=Retry(attempts=1))
async def block(state, ctx):
    mark(state, ctx)
    if state.mode == "gate in a thread":
        await asyncio.to_thread(await_gate, state)
    else:
        behave(state)


single = Workflow("single", state=State)


@single.step(once=True)
def submit(state, ctx):
    mark(state, ctx)
    behave(state)
