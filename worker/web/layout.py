"""Places a workflow's steps in rows from the top down, and routes the arrows between them."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from worker.workflow.graph import Graph, Node
from worker.workflow.steps import END

HEIGHT = 44
_ROW, _GAP, _MARGIN, _LOOP, _LETTER, _LONGEST = 76, 16, 8, 24, 7.3, 26


@dataclass(eq=False)
class Box:
    """A step, the end, or (with no name) the place where a long arrow passes a row."""

    name: str
    row: int
    node: Node | None = None
    width: float = 0
    x: float = 0  # of its middle
    above: list["Box"] = field(default_factory=list)
    below: list["Box"] = field(default_factory=list)

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _ROW

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _LONGEST else f"{self.name[: _LONGEST - 1]}…"

    @property
    def reach(self) -> float:
        """Half of the room that it takes."""
        return self.width / 2 + (_LOOP if self.node and self.name in self.node.exits else 0)


@dataclass(frozen=True)
class Arrow:
    source: str
    target: str
    path: str
    timeout: bool


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float


def draw(graph: Graph) -> Drawing:
    boxes = {name: Box(name, row, graph.nodes.get(name), 56) for name, row in _rows(graph).items()}
    for box in boxes.values():
        if box.node:
            box.width = max(132, round(len(box.label) * _LETTER) + 28)
    routes = {
        (node.name, target): _route(boxes[node.name], boxes[target])
        for node in graph.steps
        for target in dict.fromkeys(node.exits)
    }
    everything = list(dict.fromkeys([*boxes.values(), *(box for route in routes.values() for box in route)]))
    rows = [[box for box in everything if box.row == row] for row in range(max(box.row for box in everything) + 1)]
    _order(rows)
    _spread(rows)
    left = min(box.x - box.width / 2 for box in everything) - _MARGIN
    for box in everything:
        box.x = round(box.x - left)
    arrows = [
        Arrow(source, target, _path(route, downward=route[0].name == source), target not in graph.nodes[source].to)
        for (source, target), route in routes.items()
    ]
    width = max(box.x + box.reach for box in everything) + _MARGIN
    return Drawing(list(boxes.values()), arrows, width, rows[-1][0].y + HEIGHT + _MARGIN)


def _rows(graph: Graph) -> dict[str, int]:
    """Each step lies below all that lead to it, except by an arrow that closes a loop."""
    finished, seen, stack = [], {graph.start}, [graph.start]
    while stack:
        exits = graph.nodes[stack[-1]].exits if stack[-1] != END else ()
        if following := next((name for name in exits if name not in seen), None):
            seen.add(following)
            stack.append(following)
        else:
            finished.append(stack.pop())
    rows = dict.fromkeys(reversed(finished), 0)
    place = {name: index for index, name in enumerate(rows)}
    for name in rows:
        for target in graph.nodes[name].exits if name != END else ():
            if place[target] > place[name]:
                rows[target] = max(rows[target], rows[name] + 1)
    return rows


def _route(one: Box, other: Box) -> list[Box]:
    """From the upper box to the lower, through each row between."""
    top, bottom = sorted((one, other), key=lambda box: box.row)
    if top is bottom:
        return [top]
    route = [top, *(Box("", row) for row in range(top.row + 1, bottom.row)), bottom]
    for upper, lower in pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _order(rows: list[list[Box]]) -> None:
    """Sort each row by where its neighbours are, down and up in turn, and keep the order with fewest crossings."""
    tried = []
    for sweep in range(8):
        place = {box: index for row in rows for index, box in enumerate(row)}
        for row in reversed(rows) if sweep % 2 else rows:
            row.sort(key=lambda box: fmean([place[n] for n in (box.below if sweep % 2 else box.above) or [box]]))
            place |= {box: index for index, box in enumerate(row)}
        links = [[(place[box], place[lower]) for box in row for lower in box.below] for row in rows]
        crossings = sum(a < c and b > d for row in links for a, b in row for c, d in row)
        tried.append((crossings, [list(row) for row in rows]))
    rows[:] = min(tried, key=lambda each: each[0])[1]


def _spread(rows: list[list[Box]]) -> None:
    """Move each box towards its neighbours. Boxes that would overlap move as one block."""
    for sweep in range(40):
        for row in reversed(rows) if sweep % 2 else rows:
            offsets = [0.0]
            for left, right in pairwise(row):
                offsets.append(offsets[-1] + left.reach + _GAP + right.width / 2)
            blocks: list[list[tuple[float, float]]] = []
            for box, offset in zip(row, offsets, strict=True):
                # Like pulls on like, which keeps both a line of steps and a long arrow straight.
                pulls = [(n.x - offset, 8.0 if bool(n.name) == bool(box.name) else 1.0) for n in box.above + box.below]
                blocks.append([_centre(pulls or [(0, 1)])])
                while len(blocks) > 1 and _centre(blocks[-2])[0] > _centre(blocks[-1])[0]:
                    blocks[-2:] = [blocks[-2] + blocks[-1]]
            starts = [start for block in blocks for start in [_centre(block)[0]] * len(block)]
            for box, start, offset in zip(row, starts, offsets, strict=True):
                box.x = start + offset


def _centre(pulls: list[tuple[float, float]]) -> tuple[float, float]:
    weight = sum(weight for _, weight in pulls)
    return sum(x * weight for x, weight in pulls) / weight, weight


def _path(route: list[Box], *, downward: bool) -> str:
    if len(route) == 1:
        x, y = route[0].x + route[0].width / 2, route[0].y
        return f"M{x},{y + 10} C{x + 28},{y + 2} {x + 28},{y + HEIGHT - 2} {x + 1},{y + HEIGHT - 11}"
    hops = [
        (
            (_port(upper, upper.below, lower, downward), upper.y + HEIGHT),
            (_port(lower, lower.above, upper, downward), lower.y),
        )
        for upper, lower in pairwise(route)
    ]
    if not downward:
        hops = [(end, start) for start, end in reversed(hops)]
    tip = 6 if downward else -6  # A straight end, so that the arrowhead points the right way.
    curves = [f"{x},{y} C{x},{y + 3 * tip} {u},{v - 4 * tip} {u},{v - tip} L{u},{v}" for (x, y), (u, v) in hops]
    return "M" + " L".join(curves)


def _port(box: Box, neighbours: list[Box], other: Box, downward: bool) -> float:
    """Where an arrow meets the box: side by side with the others, in the order of their far ends."""
    ordered = sorted(neighbours, key=lambda neighbour: neighbour.x)
    index = ordered.index(other) + (not downward and ordered.count(other) > 1)
    return round(box.x + (index - (len(ordered) - 1) / 2) * min(22, box.width * 0.7 / len(ordered)), 1)
