"""Formats a graph as DOT and lays it out with Graphviz. Layout runs in a worker, which can be killed on timeout."""

import json
from typing import Any

import graphviz
import pygraphviz

from passlens.app.views.schemas import Box, Graph, Point

_POINTS_PER_INCH = 72
_TITLE_ADVANCE, _DETAIL_ADVANCE = 7.3, 6.7
"""The width of a character in the page's monospaced font, at 12 and 11 pixels."""
_PADDING, _NODE_HEIGHT = 34, 38
_FAST_LAYOUT_EDGE_COUNT = 150
"""Above this edge count, layout uses faster settings of lower quality."""
_STATUS_SYMBOLS = {"added": "+ ", "removed": "- ", "changed": "~ ", "fused": "> "}
_FILL_COLORS = {"added": "#dcf5e3", "removed": "#fde4e4", "changed": "#fdf0cf", "fused": "#ebe4fd"}
_EDGE_STYLES = {"before": {"style": "dashed", "color": "#c0362c"}, "after": {"color": "#18794e"}, "both": {}}


def _escape_label(*lines: str) -> str:
    """Return `lines` as an escaped label, because Graphviz interprets backslashes, entities and `<...>`."""
    printable_lines = ("".join(c if c.isprintable() else " " for c in line).replace("&", "&amp;") for line in lines)
    return str(graphviz.nohtml("\\n".join(map(graphviz.escape, printable_lines))).replace("<", "&lt;"))


def _format_title(box: Box) -> str:
    return _STATUS_SYMBOLS.get(box.status, "") + box.title


def _add_contents(dot: Any, graph: Graph, parent: str) -> None:
    for index, node in enumerate(graph.nodes):
        if node.parent == parent:
            width = max(_TITLE_ADVANCE * len(_format_title(node)), _DETAIL_ADVANCE * len(node.detail)) + _PADDING
            attributes = {
                "fillcolor": _FILL_COLORS.get(node.status, "white"),
                "width": f"{width / _POINTS_PER_INCH:.2f}",
            }
            dot.node(f"n{index}", _escape_label(_format_title(node), node.detail), **attributes)
    for index, frame in enumerate(graph.frames):
        if frame.parent == parent:
            with dot.subgraph(name=f"cluster{index}") as cluster:
                # The trailing spaces reserve width for the fold button.
                cluster.attr(
                    label=_escape_label(_format_title(frame) + "    "), labeljust="l", style="rounded", margin="12"
                )
                _add_contents(cluster, graph, frame.name)


def format_dot(graph: Graph) -> str:
    """Return the DOT source of `graph`."""
    dot = graphviz.Digraph()
    dot.attr(nodesep="0.25", ranksep="0.22", fontname="Courier", fontsize="12", newrank="true")
    if len(graph.edges) > _FAST_LAYOUT_EDGE_COUNT:
        dot.attr(nslimit="1", mclimit="0.2", splines="line")
    height = f"{_NODE_HEIGHT / _POINTS_PER_INCH:.2f}"
    dot.attr("node", shape="box", style="rounded,filled", fixedsize="true", height=height)
    dot.attr("node", fontname="Courier", fontsize="10")
    dot.attr("edge", fontname="Courier", fontsize="10", arrowsize="0.7")
    _add_contents(dot, graph, "")
    ids = {node.name: f"n{index}" for index, node in enumerate(graph.nodes)}
    for index, edge in enumerate(graph.edges):
        label = _escape_label(f" {edge.label}") if edge.label else None
        dot.edge(ids[edge.source], ids[edge.target], label, id=f"e{index}", **_EDGE_STYLES[edge.side])
    return str(dot.source)


def render_dot(source: str, format: str) -> bytes:
    """Lay out the DOT `source` and return it in the Graphviz output `format`."""
    return bytes(pygraphviz.AGraph(string=source).draw(format=format, prog="dot"))


def apply_layout(graph: Graph, layout: bytes) -> None:
    """Copy the positions in `layout`, Graphviz's `json0` output, into `graph`, and flip the y axis."""
    document = json.loads(layout)
    _, _, graph.width, graph.height = map(float, document["bb"].split(","))

    def parse_point(text: str) -> Point:
        x, y = map(float, text.split(",")[-2:])
        return x, round(graph.height - y, 2)

    for item in document.get("objects", ()):
        if item["name"].startswith("cluster"):
            box = graph.frames[int(item["name"].removeprefix("cluster"))]
            left, bottom, right, top = map(float, item["bb"].split(","))
            box.x, box.y, box.width, box.height = left, graph.height - top, right - left, top - bottom
        else:
            box = graph.nodes[int(item["name"].removeprefix("n"))]
            box.width, box.height = (float(item[size]) * _POINTS_PER_INCH for size in ("width", "height"))
            x, y = parse_point(item["pos"])
            box.x, box.y = x - box.width / 2, y - box.height / 2
    for item in document.get("edges", ()):
        edge = graph.edges[int(item["id"].removeprefix("e"))]
        if "pos" in item:
            edge.tip, *edge.points = map(parse_point, item["pos"].split())
            edge.label_at = parse_point(item["lp"]) if "lp" in item else None
