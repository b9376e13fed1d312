"""Work that the pages request ahead of the user's clicks."""

from collections.abc import Sequence

from .graph import graphviz_layout
from .graph.builder import build_step_graph
from .graph.subgraph_selection import GraphRequest
from .inspector import list_changes
from .schemas import Changes, Graph, Model
from .search import build_search_index
from .step_loader import StepFiles


class StepOverview(Model):
    """What a step opens on: its `/changes`, and its `/graph` without parameters."""

    changes: Changes
    graph: Graph


def build_overview(step: StepFiles) -> StepOverview:
    """Return the overview of `step`. This parses and lays out, so call it in a worker."""
    graph = build_step_graph(step, GraphRequest())
    graphviz_layout.apply_layout(graph, graphviz_layout.render_dot(graphviz_layout.format_dot(graph), "json0"))
    return StepOverview(changes=list_changes(step), graph=graph)


def preload_step(steps: Sequence[StepFiles], step_index: int) -> None:
    """Fill the caches that the graph, the selection and the search of `steps[step_index]` read."""
    diff, _ = steps[step_index].load_diff()
    build_step_graph(steps[step_index], GraphRequest())
    for step in steps:
        step.load_record()
    build_search_index(diff)
