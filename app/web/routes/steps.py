"""The routes for one step of a run."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import PlainTextResponse

from passlens.app.views import inspector, prefetch
from passlens.app.views.graph import graphviz_layout
from passlens.app.views.graph.builder import build_step_graph
from passlens.app.views.graph.subgraph_selection import GraphRequest
from passlens.app.views.schemas import Changes, Graph, Instruction, Matches, Model, TextDiff
from passlens.app.views.search import find_instructions
from passlens.app.views.step_loader import ViewUnavailable, get_step, load_steps
from passlens.app.views.text_diff import DiffOptions, build_text_diff
from passlens.app.web.middleware.response_cache import CachedRoute
from passlens.app.web.schemas import RUN_STEP_PATTERN
from passlens.app.web.services import AllSteps, RequestedStep, SharedServices, StepNumber

router = APIRouter(prefix="/api/runs/{id}/steps/{n}", tags=["Steps"], route_class=CachedRoute)
_MAX_NAMES = 300


class Rewrite(Model):
    rule: str
    anchor: str
    """The instruction that it fired on."""
    result: str
    """The instruction that now produces the anchor's value; empty if the anchor was only removed."""
    created: list[str]
    removed: list[str]


class Decline(Model):
    rule: str
    anchor: str
    reason: str


class Rules(Model):
    rewrites: list[Rewrite]
    declines: list[Decline]
    copies: dict[str, str]
    """For each copy of an instruction, its original."""


class SvgResponse(Response):
    media_type = "image/svg+xml"


def _declare_name_query(description: str) -> object:
    return Query(default_factory=list, max_length=_MAX_NAMES, description=f"{description}; may repeat.")


def _build_requested_graph(
    step: RequestedStep,
    unfold: Annotated[list[str], _declare_name_query("A fusion, loop or scope to unfold")],
    fold: Annotated[list[str], _declare_name_query("A fusion, loop or scope to fold")],
    grow: Annotated[list[str], _declare_name_query("A node to add neighbors to")],
    focus: Annotated[str | None, Query(description="Center on this instruction.")] = None,
    group: Annotated[int | None, Query(ge=0, description="Show a change from this group of `/changes`.")] = None,
    index: Annotated[int, Query(ge=-1, description="Which change of the group; -1 for all that fit.")] = 0,
    scopes: Annotated[bool | None, Query(description="Group by name scope. Default: if nothing is in focus.")] = None,
) -> Graph:
    return build_step_graph(step, GraphRequest(focus, group, index, unfold, fold, grow), scopes)


RequestedGraph = Annotated[Graph, Depends(_build_requested_graph)]


@router.get("/ir", response_class=PlainTextResponse)
def get_ir(step: RequestedStep) -> Response:
    """The snapshot's text. For a dump or a log, it is the uploaded text verbatim."""
    return PlainTextResponse(step.read_attachment("ir"))


@router.get("/module", response_class=PlainTextResponse)
def get_module(step: RequestedStep) -> Response:
    """The whole module after the step, with the names that the other routes use."""
    return PlainTextResponse(step.read_attachment("module"))


@router.get("/diff")
def get_diff(
    services: SharedServices,
    step: RequestedStep,
    metadata: Annotated[bool, Query(description="Whether to keep locations and metadata.")] = True,
    whole: Annotated[bool, Query(description="Whether to include unchanged lines outside the context.")] = False,
    split: Annotated[bool, Query(description="Whether to put old and new lines in one row.")] = False,
    locate: Annotated[str | None, Query(description="An instruction whose row to include and locate.")] = None,
    line: Annotated[int | None, Query(description="A line of the later text whose row to locate instead.")] = None,
    against: Annotated[
        str | None,
        Query(pattern=RUN_STEP_PATTERN, description="`RUN:STEP`, to compare with instead of the previous step."),
    ] = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=0, le=5000)] = 500,
) -> TextDiff:
    """The text diff, paginated by rows. A step that changed nothing returns the whole text."""
    other = None
    if against:
        run_id, _, step_index = against.partition(":")
        other = get_step(load_steps(services.store, run_id), int(step_index))
    options = DiffOptions(metadata, whole, split, locate or (None if other else step.culprit))
    return build_text_diff(step, other, options, line, offset, limit)


@router.get("/graph")
def get_graph(services: SharedServices, graph: RequestedGraph) -> Graph:
    """The laid-out graph diff around one change or instruction; by default, the culprit or the first change."""
    return services.lay_out_graph(graph)


@router.get("/graph.dot", response_class=PlainTextResponse)
def get_graph_as_dot(graph: RequestedGraph) -> str:
    """The same view in Graphviz's DOT language."""
    return graphviz_layout.format_dot(graph)


@router.get("/graph.svg", response_class=SvgResponse)
def get_graph_as_svg(services: SharedServices, graph: RequestedGraph) -> Response:
    """The same view as an SVG image."""
    return SvgResponse(services.render_graph(graphviz_layout.format_dot(graph), "svg"))


@router.get("/changes")
def get_changes(step: RequestedStep) -> Changes:
    """Groups of similar changes with their rules, and the declined rules with their reasons."""
    return inspector.list_changes(step)


@router.get("/overview")
def get_overview(services: SharedServices, step: RequestedStep) -> prefetch.StepOverview | None:
    """The step's changes and default graph, computed at low priority. Null if they are unavailable."""
    with suppress(ViewUnavailable):
        return services.compute_in_background(prefetch.build_overview, step)
    return None


@router.get("/preload", status_code=204)
def preload_step(steps: AllSteps, n: StepNumber) -> None:
    """Parses and indexes the step, so that the next requests about it are fast."""
    with suppress(ViewUnavailable):
        prefetch.preload_step(steps, n)


@router.get("/rules")
def get_rules(step: RequestedStep) -> Rules:
    """Every rule that fired or declined, in order."""
    return Rules.model_validate_json(step.read_attachment("record"))


@router.get("/instruction")
def get_instruction(
    steps: AllSteps, n: StepNumber, name: Annotated[str, Query(description="Its name before or after the step.")]
) -> Instruction:
    """One instruction: attributes, operands, users, source line and history."""
    return inspector.inspect_instruction(steps, n, name)


@router.get("/search")
def search_instructions(
    step: RequestedStep, q: Annotated[str, Query(max_length=200, description="An RE2 pattern, such as `dot.*bf16`.")]
) -> Matches:
    """Matches each instruction's name, operation, type and scope, on one line. Changed ones come first."""
    return find_instructions(step, q)
