"""The API's response models for a step's views."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from passlens.compiler.api.inspection import Status

Side = Literal["before", "after", "both"]
Point = tuple[float, float]


class Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Box(Model):
    """An instruction, or the frame around an unfolded one. Positions are in points from the top left."""

    name: str
    title: str
    """The name, truncated to fit."""
    detail: str = ""
    status: Status
    side: Side
    parent: str = ""
    """The name of the enclosing frame."""
    role: Literal["library", "container", "source", "scope", "plain"] = "plain"
    foldable: bool = False
    is_output: bool = False
    more: int = 0
    """How many of its operands and users are not drawn."""
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0


class Edge(Model):
    source: str
    target: str
    side: Side
    label: str
    """The value's type; empty on an edge from an instruction to a parameter of its region."""
    points: list[Point] = []
    """A cubic Bézier path."""
    tip: Point | None = None
    label_at: Point | None = None


class Graph(Model):
    """Both snapshots in one layout, so that nodes keep their positions between before and after."""

    nodes: list[Box]
    frames: list[Box]
    """Outer frames come first."""
    edges: list[Edge]
    centre: list[str]
    """The nodes that the view centers on."""
    change: tuple[int, int] | None
    """The group and the index in it of the change in view; the index is -1 for a whole group."""
    total: int
    """The number of instructions in the union of the two snapshots."""
    omitted: int
    """The number of requested nodes that exceeded the node limit."""
    scopes: bool | None = None
    """Whether instructions are grouped by name scope; null if none has one."""
    width: float = 0
    height: float = 0


class ChangeGroup(Model):
    title: str
    rules: list[str]
    instructions: list[str]
    """The primary instruction of each change."""


class DeclineGroup(Model):
    rule: str
    reason: str
    instructions: list[str]


class Changes(Model):
    counts: dict[Status, int]
    groups: list[ChangeGroup]
    near_misses: list[DeclineGroup]


class Line(Model):
    kind: Literal["same", "removed", "added", "gap"]
    before: int | None = None
    """The line number in the earlier snapshot's text."""
    after: int | None = None
    text: str
    marks: list[tuple[int, int]] = []
    """The spans of `text` that changed."""
    name: str | None = None
    """The instruction that it defines."""
    opposite: Line | None = None
    """In side-by-side layout, the corresponding line of the earlier text, if it differs."""


class TextDiff(Model):
    total: int
    added: int
    removed: int
    hunks: list[int]
    """The row at which each run of changed lines starts."""
    located: int | None
    """The row of the requested line or instruction."""
    lines: int
    """The line count of the longer text."""
    widest: int
    """The character count of the longest row."""
    offset: int
    rows: list[Line]


class InstructionRef(Model):
    name: str
    type: str
    value: str | None
    """The element value of a splat constant."""
    status: Status


class Attribute(Model):
    name: str
    value: str | None
    before: str | None
    """Equal to `value` unless this step changed it."""


class SourceLine(Model):
    scope: str
    file: str
    line: int


class HistoryEvent(Model):
    step: int
    name: str
    what: Literal["created", "replaced", "removed", "moved", "changed", "took over", "renamed", "declined"]
    rule: str
    others: list[str]
    reason: str


class Instruction(InstructionRef):
    kind: str
    attributes: list[Attribute]
    operands: list[InstructionRef]
    former_operands: list[InstructionRef]
    """The operands that this step removed."""
    users: list[InstructionRef]
    user_count: int
    owners: list[str]
    """The enclosing instructions and `@function`, innermost first."""
    inside: list[InstructionRef]
    """What its regions, or its callee, yield."""
    source: SourceLine | None
    history: list[HistoryEvent]
    """The rules that fired on it or declined, over the whole run."""
    trail: list[str | None]
    """Its name in each step."""


class Matches(Model):
    total: int
    matches: list[InstructionRef]
    problem: str | None = None
    """The pattern's syntax error."""
