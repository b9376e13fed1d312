"""Builds the nodes, frames and edges of a selected subgraph, for layout."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from passlens.app.views.inspector import format_attributes
from passlens.app.views.schemas import Box, Edge, Graph, Side
from passlens.app.views.step_loader import StepFiles
from passlens.compiler.api.inspection import (
    FUNCTION,
    SCOPE,
    Change,
    Diff,
    ModuleIndex,
    Trait,
    compute_scoped_fraction,
    get_defining_name,
    get_label,
    get_stem,
    group_by_scope,
    has_trait,
)
from passlens.compiler.api.modules import Op, TupleType, Type

from .folding import Folding
from .subgraph_selection import GraphRequest, Subgraph, select_subgraph

_MAX_LABEL_LENGTH = 34
_MAX_UNGROUPED_SIZE = 100
_group_by_scope_cached = lru_cache(maxsize=4)(group_by_scope)


def _truncate_label(text: str) -> str:
    """Return `text` truncated in the middle, which keeps a name's numeric suffix."""
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 9]}…{text[-8:]}"


def _format_type(type: Type) -> str:
    text = str(type)
    return (
        f"tuple of {len(type.elements)}"
        if isinstance(type, TupleType) and len(text) > _MAX_LABEL_LENGTH
        else _truncate_label(text)
    )


def _get_value_type(side: ModuleIndex, value: str) -> Type:
    type = side.ops[get_defining_name(value)].type
    for index in value.split("#")[1:]:
        type = type.elements[int(index)] if isinstance(type, TupleType) else type
    return type


def _get_side(is_before: bool, is_after: bool) -> Side:
    return "both" if is_before and is_after else "before" if is_before else "after"


def _format_change(old: Op, new: Op) -> str | None:
    """Return `old → new` for the opcode or the only changed attribute, or None if there is no short one."""
    if old.kind != new.kind:
        return _truncate_label(f"{old.kind} → {new.kind}")
    old_attributes, new_attributes = format_attributes(old), format_attributes(new)
    changed = [
        f"{old_attributes.get(key, 'none')} → {new_attributes.get(key, 'none')}"
        for key in new_attributes | old_attributes
        if old_attributes.get(key) != new_attributes.get(key)
    ]
    return changed[0] if len(changed) == 1 and len(changed[0]) <= _MAX_LABEL_LENGTH else None


def _format_detail(folding: Folding, op: Op) -> str:
    """Return the details of `op` that its name does not convey, excluding its type."""
    side = folding.diff.get_index(op.name)
    if (value := side.format_splat(op.name)) is not None:
        return f"{op.kind} {value}"
    if has_trait(op, Trait.COMBINERS) and op.regions:
        roots = [side.ops[name].kind for name in side.get_region_results(op.name) if name in side.ops]
        return f"{op.kind} by {roots[0]}" if len(roots) == 1 and roots[0] != "tuple" else op.kind
    if op.regions:
        return f"{op.kind} of {sum(len(region.ops) for region in op.regions)}"
    if "callee" in op.attrs:
        return f"{op.kind} @{op.attrs['callee']}"
    values = [folding.get_inlined_splat(folding.find_producer(side, get_defining_name(name))) for name in op.operands]
    if any(values):
        return f"{op.kind}({', '.join(value or '·' for value in values)})"
    op_label = get_label(op) if has_trait(op, Trait.LIBRARY) else op.kind
    return "" if op_label == get_stem(op.name) else op_label


def _format_caption(folding: Folding, op: Op, has_typed_edge: bool) -> str:
    if op.kind == SCOPE:
        return f"{op.attrs['size']:,} instructions"
    if folding.diff.get_status(op.name) == "changed" and (
        change_label := _format_change(folding.diff.before.ops[op.name], op)
    ):
        return change_label
    detail = _format_detail(folding, op)
    return _truncate_label(
        detail if detail and has_typed_edge else f"{detail} {_format_type(op.type)}".strip().removesuffix(" ()")
    )


def _create_box(diff: Diff, name: str, is_before: bool) -> Box:
    op, parent = diff.get_op(name), diff.get_parent(name)
    return Box(
        name=name,
        title=_truncate_label(op.attrs["title"] if op.kind == SCOPE else name),
        role="scope" if op.kind == SCOPE else "plain",
        status=diff.get_status(name),
        side=_get_side(is_before, name in diff.after.ops),
        parent=parent,
        foldable=op.kind != FUNCTION and bool(diff.get_children(name)),
    )


def _iter_edges(folding: Folding, names: list[str]) -> Iterator[Edge]:
    diff, drawn = folding.diff, set(names)
    for name in names:
        old, new = (
            {
                (source, _format_type(_get_value_type(side, value))): None
                for source, value in folding.iter_operands(side, name)
            }
            for side in (diff.before, diff.after)
        )
        bundles: dict[tuple[str, Side], list[str]] = {}
        for key in new | old:
            if key[0] in drawn:
                bundles.setdefault((key[0], _get_side(key in old, key in new)), []).append(key[1])
        for (source, side), types in bundles.items():
            yield Edge(source=source, target=name, side=side, label=types[0] + ", …" * (len(types) > 1))
        if diff.get_op(name).kind == "parameter" and diff.get_parent(name) in drawn:
            side = _get_side(name in diff.before.ops, name in diff.after.ops)
            yield Edge(source=diff.get_parent(name), target=name, side=side, label="")


def build_graph(subgraph: Subgraph) -> Graph:
    """Return the nodes, frames and edges of `subgraph`, without positions."""
    folding, diff, drawn = subgraph.folding, subgraph.folding.diff, set(subgraph.names)
    edges = list(_iter_edges(folding, subgraph.names))
    labeled = {edge.source for edge in edges if edge.label}
    owners = {owner: None for name in subgraph.names for owner in [*diff.iter_ancestors(name)][::-1]}
    functions = [owner for owner in owners if diff.get_op(owner).kind == FUNCTION]
    outputs = {
        folding.find_producer(side, name)
        for f in functions
        for side in [diff.get_index(f)]
        for name in side.get_region_results(f)
    }
    if functions == [f"@{diff.after.module.entry}"]:
        del owners[functions[0]]
    nodes = []
    for name in subgraph.names:
        op, box = (
            diff.get_op(name),
            _create_box(diff, name, any(n in diff.before.ops for n in folding.get_represented_names(name))),
        )
        box.detail = _format_caption(folding, op, name in labeled)
        box.more = sum(other not in drawn for other in folding.find_neighbors(name))
        box.is_output = name in outputs and op.kind != SCOPE
        if has_trait(op, Trait.LIBRARY):
            box.role = "library"
        elif op.regions and not has_trait(op, Trait.COMBINERS):
            box.role = "container"
        elif not op.operands and op.kind != SCOPE:
            box.role = "source"
        box.foldable &= name not in owners
        box.parent = name if name in owners else box.parent if box.parent in owners else ""
        nodes.append(box)
    frames = [_create_box(diff, name, name in diff.before.ops) for name in owners]
    for frame in frames:
        frame.parent = frame.parent if frame.parent in owners else ""
    return Graph(
        nodes=nodes,
        frames=frames,
        edges=edges,
        centre=subgraph.center,
        change=subgraph.change,
        total=diff.size,
        omitted=subgraph.omitted,
    )


def build_diff_graph(
    diff: Diff, groups: Sequence[Sequence[Change]], request: GraphRequest, scopes: bool | None = None
) -> Graph:
    """Return the graph of `diff` that `request` selects, without positions.

    If `scopes` is None, a large snapshot with no changes and no focus is grouped by name scope.
    """
    if not (scoped_fraction := compute_scoped_fraction(diff.after)):
        scopes = None
    elif scopes is None:
        scopes = not groups and request.focus is None and scoped_fraction > 0.5 and diff.size > _MAX_UNGROUPED_SIZE
    graph = build_graph(select_subgraph(_group_by_scope_cached(diff) if scopes else diff, groups, request))
    graph.scopes = scopes
    return graph


def build_step_graph(step: StepFiles, request: GraphRequest, scopes: bool | None = None) -> Graph:
    """Return the graph of `step` that `request` selects, without positions. The default focus is the culprit."""
    diff, groups = step.load_diff()
    if request.focus is None and request.group is None and step.culprit and step.culprit in diff:
        request = request._replace(focus=step.culprit)
    return build_diff_graph(diff, groups, request, scopes)
