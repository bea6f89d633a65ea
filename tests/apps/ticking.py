"""A schedule that ticks every second."""

from worker import Workflow

flow = Workflow("ticking")
flow.step(name="only")(lambda state: None)
flow.schedule("* * * * * *", name="second", missed="all")(lambda tick: {"tick": int(tick.timestamp())})
