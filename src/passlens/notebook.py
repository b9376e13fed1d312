"""Renders a report as self-contained HTML: the verdict, the steps, and the graph around the culprit."""

from importlib.resources import files

import graphviz
import jinja2

from passlens.app.views.graph.graphviz_layout import render_dot
from passlens.compiler.api.inspection import ModuleIndex, get_defining_name, get_label
from passlens.compiler.api.modules import Module
from passlens.compiler.api.tracing import Report, describe_findings

_OPERAND_DEPTH = 2
_MAX_NEIGHBORS = 4
_MAX_LABEL_LENGTH = 48


def _draw_culprit(module: Module, culprit: str) -> str:
    """Return the SVG of instruction `culprit` of `module`, with its nearest operands and its users."""
    index = ModuleIndex(module)
    if culprit not in index.ops:
        return ""
    edges, frontier = [(culprit, user) for user in index.users.get(culprit, [])[:_MAX_NEIGHBORS]], [culprit]
    for _ in range(_OPERAND_DEPTH):
        added = [(get_defining_name(x), name) for name in frontier for x in index.ops[name].operands[:_MAX_NEIGHBORS]]
        edges, frontier = edges + added, [operand for operand, _ in added]
    names = dict.fromkeys([culprit, *(name for edge in edges for name in edge)])
    node_ids = {name: str(number) for number, name in enumerate(names)}
    style = {"shape": "box", "style": "rounded,filled", "fontname": "Helvetica", "fontsize": "10"}
    graph = graphviz.Digraph("culprit", strict=True, node_attr=style)
    for name, node_id in node_ids.items():
        lines = name, f"{get_label(index.ops[name])} {index.ops[name].type}"
        label = graphviz.nohtml("\\n".join(graphviz.escape(line[:_MAX_LABEL_LENGTH]) for line in lines))
        graph.node(node_id, label, fillcolor="#ffc9c9" if name == culprit else "#f1f3f5")
    graph.edges((node_ids[operand], node_ids[user]) for operand, user in edges)
    svg = render_dot(graph.source, "svg").decode()
    return svg[svg.index("<svg") :]


def format_report_html(report: Report, module: Module | None) -> str:
    """Return the HTML of `report`. `module` is the snapshot of its main finding."""
    template = (files("passlens") / "templates" / "notebook_report.html").read_text("utf-8")
    finding = report.main_finding
    graph = _draw_culprit(module, finding.name) if module and finding and finding.name else ""
    html: str = jinja2.Template(template, autoescape=True).render(
        report=report, finding=finding, sentences=describe_findings(report), graph=graph
    )
    return html
