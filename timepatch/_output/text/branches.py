"""The rows of a loop's trees before any are folded: calls, layers, and the lines in them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from timepatch._analysis.calls import place_of
from timepatch._analysis.lines import LineCost
from timepatch._analysis.loops import UNTIMED
from timepatch._analysis.tree import Node
from timepatch._analysis.wording import PLUMBING, code_of, place
from timepatch._output.text.folding import ITSELF, UNEXPLAINED, Branch, added_up
from timepatch._recording.stages import RECOMPUTED, STAGES

_WORTH_A_ROW = 0.01  # of the time that lines explain; a smaller rest is only their imprecision
# Lines and calls are timed apart. Up to this factor, lines keep the times that findings quote.
_SLACK = 1.1


class _Openings:
    """Opens the own time of these nodes into the lines that ran in it."""

    def __init__(self, nodes: Sequence[Node], lines: Iterable[LineCost]) -> None:
        self._lines: dict[str, list[LineCost]] = defaultdict(list)
        for line in lines:
            self._lines[line.inside or UNTIMED].append(line)
        self._own: dict[str, float] = defaultdict(float)
        for node in _every(nodes):
            if node.stage != "backward":
                self._own[node.name] += node.self_time

    def rows(self, name: str, own: float) -> tuple[Branch, ...]:
        """They add up to about `own`. A name that is in a tree twice shares out its lines."""
        lines = self._lines.get(name)
        if not lines or own <= 0:
            return ()
        scale = own / max(self._own[name], sum(line.per_step for line in lines) / _SLACK, own)
        rows = [
            Branch(line_row(line), None, (time, None), time, line=line)
            for line in lines
            if (time := line.per_step * scale)
        ]
        explained = sum(row.weight for row in rows)
        if explained < _WORTH_A_ROW * own:  # the only row would repeat the one above it
            return ()
        if (rest := own - explained) > _WORTH_A_ROW * own:
            rows.append(Branch(UNEXPLAINED, None, (rest, None), rest))
        return tuple(rows)


def line_row(line: LineCost) -> str:
    return f"{place(line)} {code_of(line)}".rstrip()


def _every(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _every(node.children)


def pipeline(
    nodes: Sequence[Node],
    floor: float,
    without_layers: bool = False,
    lines: Iterable[LineCost] = (),
) -> list[Branch]:
    """Branches of host time and device time."""
    layers = {node.name for node in _model_roots(nodes, "forward")} if without_layers else set()
    openings = _Openings(nodes, lines)

    def branch(node: Node) -> Branch:
        inner = list(node.children)
        if without_layers and node.stage == "forward":
            inner = []
        elif without_layers and node.stage == "backward":
            inner = [child for child in inner if child.name not in layers]
        again = [child for child in inner if child.name.endswith(RECOMPUTED)]
        children = branches([child for child in inner if child not in again])
        if again:
            children.append(added_up("(recomputing checkpoints)", branches(again)))
        elif len(inner) < len(node.children):
            children = []  # the rest is too little to show apart from the layers
        is_backward = node.stage == "backward"
        in_lines = () if is_backward else openings.rows(node.name, node.self_time)
        if not node.children:
            children = list(in_lines)
        elif node.self_time >= floor and (children or is_backward):
            words = "(in no layer)" if is_backward else ITSELF
            own = Branch(words, None, (node.self_time, None), node.self_time, in_lines)
            children.insert(0, own)
        times = (node.time, node.device_time)
        return Branch(node.name, node.stage, times, max(node.time, node.cost), tuple(children))

    def branches(siblings: Iterable[Node]) -> list[Branch]:
        found = []
        for node in siblings:
            if node.name not in PLUMBING:
                found.append(branch(node))
                continue
            in_lines = openings.rows(node.name, node.self_time)
            words = "(around the model)" if in_lines else f"({PLUMBING[node.name]})"
            own = Branch(words, None, (node.self_time, None), node.self_time, in_lines)
            found += [*branches(node.children), own]
        return found

    # What ran inside a framework's own calls takes its place in the pipeline.
    return sorted(
        branches(nodes), key=lambda one: place_of(one.stage) if one.stage else len(STAGES)
    )


def layers(nodes: Sequence[Node], floor: float, lines: Iterable[LineCost] = ()) -> list[Branch]:
    """Branches of each layer's forward and backward time, on the device's clock if any."""
    wholes = _model_roots(nodes, "backward")
    backward = [child for whole in wholes for child in whole.children]
    return _paired(_model_roots(nodes, "forward"), backward, floor, _Openings(nodes, lines))


def by_type(roots: Sequence[Branch], types: Mapping[str, str]) -> list[tuple[str, int, Branch]]:
    """Each type, how many layers have it, and their own times added up. The costliest is first."""
    own: dict[str, list[Branch]] = defaultdict(list)
    named: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        layer = waiting.pop()
        inner = [child for child in layer.children if child.stage]
        waiting += inner
        if kind := types.get(layer.name):
            own[kind].append(_own_part(layer, inner))
            named[layer.name] = kind
    counts = Counter(named.values())
    totals = [(kind, counts[kind], added_up(kind, parts)) for kind, parts in own.items()]
    return sorted(totals, key=lambda total: -total[2].weight)


def _model_roots(nodes: Sequence[Node], stage: str) -> list[Node]:
    """The outermost nodes of that stage, also inside spans and an optimizer's closure."""
    found = []
    for node in nodes:
        if node.stage == stage:
            found.append(node)
        elif node.stage not in ("forward", "backward"):
            found += _model_roots(node.children, stage)
    return found


def _paired(
    forward: Sequence[Node], backward: Sequence[Node], floor: float, openings: _Openings
) -> list[Branch]:
    """One branch for each layer, holding both its forward and its backward time."""
    by_name: dict[str, tuple[list[Node], list[Node]]] = {node.name: ([], []) for node in forward}
    for side, nodes in enumerate((forward, backward)):
        for node in nodes:
            if node.name in by_name:
                by_name[node.name][side].append(node)
    branches = []
    for name, sides in by_name.items():
        times = tuple(sum(node.cost for node in side) if side else None for side in sides)
        ahead, back = ([child for node in side for child in node.children] for side in sides)
        children = _paired(ahead, back, floor, openings)
        branch = Branch(name, "forward", times, sum(filter(None, times)))
        own = _own_part(branch, children)
        # Lines are timed on the host's clock, so they are no part of a device's time.
        on_host = sum(node.self_time for node in sides[0] if node.device_time is None)
        in_lines = openings.rows(name, on_host)
        if in_lines and (back_time := own.times[1]):
            in_lines += (Branch("(backward)", None, (None, back_time), back_time),)
        if not children:
            children = list(in_lines)
        elif own.weight >= floor:
            children.insert(0, replace(own, children=in_lines))
        branches.append(replace(branch, children=tuple(children)))
    return branches


def _own_part(layer: Branch, inner: Sequence[Branch]) -> Branch:
    inside = added_up("", inner).times if inner else (None, None)
    times = tuple(
        None if time is None else max(time - (part or 0.0), 0.0)
        for time, part in zip(layer.times, inside, strict=True)
    )
    return Branch(ITSELF, None, times, layer.weight - sum(child.weight for child in inner))
