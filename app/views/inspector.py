"""The sidebar's data: a step's changes, and the details of one instruction."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from passlens.app.store.runs import NotFound
from passlens.compiler.api.inspection import (
    DEFINITIONS,
    FUNCTION,
    Diff,
    get_defining_name,
    get_shardings,
    iter_events,
    track_instruction_names,
)
from passlens.compiler.api.modules import Literal, Op

from .schemas import (
    Attribute,
    ChangeGroup,
    Changes,
    DeclineGroup,
    HistoryEvent,
    Instruction,
    InstructionRef,
    SourceLine,
)
from .step_loader import StepFiles

_MAX_REFERENCES = 200
_MAX_VALUE_LENGTH = 600
_PRINTING_ATTRIBUTES = ("spelling", "template", "imports", "counts", "container")
"""Attributes that only control how the instruction is printed."""


def list_changes(step: StepFiles) -> Changes:
    """Return the change groups of `step`, and its declined rules grouped by rule and reason."""
    diff, groups = step.load_diff()
    declined: dict[tuple[str, str], list[str]] = {}
    for rule, anchor, reason in step.load_record().lineage.declines:
        declined.setdefault((rule, reason), []).append(anchor)
    return Changes(
        counts=Counter(status for name, status in diff.statuses.items() if diff.get_op(name).kind != FUNCTION),
        groups=[
            ChangeGroup(
                title=group[0].title, rules=list(group[0].rules), instructions=[c.primary_names[0] for c in group]
            )
            for group in groups
        ],
        near_misses=[
            DeclineGroup(rule=rule, reason=reason, instructions=anchors)
            for (rule, reason), anchors in sorted(declined.items(), key=lambda item: -len(item[1]))
        ],
    )


def _format_value(value: Any) -> str:
    if isinstance(value, Literal):
        return np.array2string(value.array, separator=", ", threshold=32, max_line_width=_MAX_VALUE_LENGTH)
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_attributes(op: Op) -> dict[str, str]:
    """Return the opcode, type, layout, sharding and non-default attributes of `op` as text, by name."""
    defaults = {attr.name: attr.default for attr in DEFINITIONS[op.kind].attrs} if op.kind in DEFINITIONS else {}
    attrs = {
        name: value
        for name, value in op.attrs.items()
        if name not in _PRINTING_ATTRIBUTES and value != defaults.get(name)
    }
    if op.kind not in DEFINITIONS and "template" in op.attrs:
        attrs["text"] = " ".join("…".join(op.attrs["template"][::2]).split())
    shardings = "; ".join(str(sharding) for sharding in get_shardings(op) if sharding) or None
    attributes = {"operation": op.kind, "type": str(op.type), "layout": op.layout, "distribution": shardings}
    attributes |= {**attrs, **dict(op.extra)}
    return {name: _format_value(value)[:_MAX_VALUE_LENGTH] for name, value in attributes.items() if value is not None}


def build_mentions(diff: Diff, names: Iterable[str]) -> list[InstructionRef]:
    """Return a reference to each of `names` that is in `diff`, up to `_MAX_REFERENCES`."""
    known_names = [name for name in map(get_defining_name, names) if name in diff][:_MAX_REFERENCES]
    return [
        InstructionRef(
            name=n,
            type=str(diff.get_op(n).type)[:_MAX_VALUE_LENGTH],
            value=diff.get_index(n).format_splat(n),
            status=diff.get_status(n),
        )
        for n in known_names
    ]


def require_instruction(step: StepFiles, name: str) -> Diff:
    """Return the diff of `step`. Raise NotFound if it has no instruction `name`."""
    diff, _ = step.load_diff()
    if name not in diff:
        raise NotFound(f"this step has no instruction '{name}'")
    return diff


def inspect_instruction(steps: Sequence[StepFiles], step_index: int, name: str) -> Instruction:
    """Return the details and the history of instruction `name` in `steps[step_index]`."""
    diff = require_instruction(steps[step_index], name)
    side, op = diff.get_index(name), diff.get_op(name)
    old = diff.before.ops.get(name, op)
    attributes, old_attributes = format_attributes(op), format_attributes(old)
    scope, file, line, *_ = side.module.sources.resolve_location(op.location)
    records = [step.load_record() for step in steps]
    names, users = track_instruction_names(records, step_index, name), side.users.get(name, [])
    is_fused = diff.get_status(name) == "fused"
    return Instruction(
        **build_mentions(diff, [name])[0].model_dump(),
        kind=op.kind,
        attributes=[
            Attribute(name=key, value=attributes.get(key), before=old_attributes.get(key))
            for key in attributes | old_attributes
        ],
        operands=build_mentions(diff, op.inputs),
        former_operands=build_mentions(diff, (n for n in old.inputs if n not in op.inputs and not is_fused)),
        users=build_mentions(diff, users),
        user_count=len(users),
        owners=list(diff.iter_ancestors(name)),
        inside=build_mentions(
            diff, [f"@{op.attrs['callee']}"] if "callee" in op.attrs else side.get_region_results(name)
        ),
        source=SourceLine(scope=scope, file=file, line=line) if scope or file else None,
        history=[HistoryEvent(**event._asdict()) for event in iter_events(records, names)],
        trail=names,
    )
