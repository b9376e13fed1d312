"""Partitions a step's graph diff into titled changes, and groups the changes that have the same title and rules."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from passlens.compiler.analysis.module_index import FUNCTION, get_defining_name
from passlens.compiler.ir import Op
from passlens.compiler.ir.lineage import Lineage, Rewrite
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ops import Trait, get_label, has_trait

from .graph_diff import Diff, have_same_head

_MAX_TITLE_TERMS = 3


class Change(NamedTuple):
    title: str
    """Such as `dot + add → cublas-lt-matmul`."""
    rules: tuple[str, ...]
    primary_names: tuple[str, ...]
    """The instructions that the title refers to, the most significant first."""
    members: tuple[str, ...]
    """`primary_names` and every other instruction that the change affects."""


def group_changes(diff: Diff, lineage: Lineage) -> list[list[Change]]:
    """Return the changes in `diff` in groups: those with a rule in `lineage` first, then by decreasing size."""
    changes = [
        change for chain in _iter_rewrite_chains(lineage.rewrites) if (change := _build_rewrite_change(diff, chain))
    ]
    changes += _iter_unexplained_changes(diff, {name for change in changes for name in change.members})
    groups: dict[tuple[str, tuple[str, ...]], list[Change]] = {}
    for change in changes:
        groups.setdefault((change.title, change.rules), []).append(change)
    return sorted(groups.values(), key=lambda group: (not group[0].rules, -len(group)))


def _find_components(count: int, links: Iterable[tuple[int, int]]) -> Iterable[list[int]]:
    parents = list(range(count))

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for a, b in links:
        parents[find_root(a)] = find_root(b)
    components: dict[int, list[int]] = {}
    for item in range(count):
        components.setdefault(find_root(item), []).append(item)
    return components.values()


def _iter_rewrite_chains(rewrites: Sequence[Rewrite]) -> Iterator[list[Rewrite]]:
    """Yield `rewrites` in connected groups: a rewrite joins the one that created an instruction it uses."""
    creators = {name: index for index, rewrite in enumerate(rewrites) for name in rewrite.created}
    links = (
        (index, creators[name])
        for index, rewrite in enumerate(rewrites)
        for name in (rewrite.anchor, rewrite.result, *rewrite.removed)
        if name in creators
    )
    return ([rewrites[index] for index in component] for component in _find_components(len(rewrites), links))


def _build_rewrite_change(diff: Diff, chain: Sequence[Rewrite]) -> Change | None:
    def filter_present(names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(map(get_defining_name, names)) if name in diff]

    anchors = [name for name in filter_present(rewrite.anchor for rewrite in chain) if name in diff.before.ops]
    results = filter_present(rewrite.result for rewrite in reversed(chain))
    members = filter_present(
        [*anchors, *results, *(name for rewrite in chain for name in rewrite.created + rewrite.removed)]
    )
    if not any(name in diff.statuses for name in members):
        return None
    return _build_change(diff, tuple(dict.fromkeys(rewrite.rule for rewrite in chain)), anchors, results, members)


def _is_incidental(diff: Diff, name: str) -> bool:
    """Return whether instruction `name` was added or removed only as a side effect of another change."""
    module_index, op, owner = diff.get_index(name), diff.get_op(name), diff.get_parent(name)
    if op.kind == FUNCTION:
        # XLA keeps an unused computation until a later pass removes it.
        return (
            diff.get_status(name) == "added"
            and bool(inside := diff.get_children(name))
            and inside[-1] in diff.before.ops
        )
    if owner in diff.before.ops and owner in diff.after.ops and diff.get_op(owner).kind != FUNCTION:
        is_rebuilt = diff.before.ops[owner].kind != diff.get_op(owner).kind
        if is_rebuilt or (op.kind == "parameter" and owner in diff.statuses):
            return True
    users = module_index.users.get(name, ())
    return module_index.format_splat(name) is not None and any(
        diff.get_status(user) not in ("same", "rewired") for user in users
    )


def _iter_unexplained_changes(diff: Diff, explained: set[str]) -> Iterator[Change]:
    """Yield the connected components of the differences that are not in `explained`."""
    changed_parents = {diff.get_parent(name) for name in diff.statuses}

    def is_consequence(name: str) -> bool:
        if name in explained or diff.statuses.get(diff.get_parent(name)) in ("added", "removed"):
            return True
        if name not in diff.before.ops or name not in diff.after.ops:
            return _is_incidental(diff, name)
        old, new = diff.before.ops[name], diff.after.ops[name]
        if diff.get_status(name) == "changed":
            return name in changed_parents and have_same_head(old, new)
        old_inputs, new_inputs = (op.regions[0].results if op.kind == FUNCTION else op.inputs for op in (old, new))
        dropped = {get_defining_name(source) for source in set(old_inputs) - set(new_inputs)}
        return bool(dropped) and all(source in explained or diff.get_status(source) == "removed" for source in dropped)

    names = [name for name in diff.statuses if not is_consequence(name)]
    indices = {name: index for index, name in enumerate(names)}
    links = (
        (index, indices[get_defining_name(source)])
        for name, index in indices.items()
        for source in diff.get_op(name).operands
        if get_defining_name(source) in indices
    )
    for component in _find_components(len(names), links):
        members = [names[index] for index in component]
        yield _build_change(diff, (), [name for name in members if name in diff.before.ops], [], members)


def _format_op(op: Op) -> str:
    return (
        get_stem(op.name) if has_trait(op, Trait.FUSION) else get_label(op) if has_trait(op, Trait.LIBRARY) else op.kind
    )


def _format_ops(ops: Sequence[Op]) -> str:
    terms = list(dict.fromkeys(map(_format_op, ops)))
    return " + ".join(terms) if len(terms) <= _MAX_TITLE_TERMS else f"{len(ops)} instructions"


def _build_change(
    diff: Diff, rules: tuple[str, ...], anchors: list[str], results: list[str], members: list[str]
) -> Change:
    added = [diff.get_op(name) for name in members if diff.get_status(name) == "added"]
    major_ops = [op for op in added if has_trait(op, Trait.FUSION) or has_trait(op, Trait.LIBRARY)]
    created = major_ops or [op for op in added if not diff.after.format_splat(op.name)] or added
    old = _format_ops([diff.before.ops[name] for name in anchors])
    kept = [name for name in anchors if name in diff.after.ops]
    if converted := next((name for name in kept if diff.before.ops[name].kind != diff.get_op(name).kind), None):
        return Change(
            f"{diff.before.ops[converted].kind} → {diff.get_op(converted).kind}", rules, (converted,), tuple(members)
        )
    if created:
        title = f"{old} → {_format_ops(created)}" if old else f"{_format_ops(created)} added"
    elif kept:
        title = f"{old} {'changed' if any(diff.get_status(name) == 'changed' for name in members) else 'rewired'}"
    elif anchors and results and diff.get_op(results[0]).kind == diff.get_op(anchors[0]).kind:
        title = f"duplicate {old} merged"
    else:
        title = f"{old or 'instruction'} removed"
    ends = results + anchors if created else anchors + results
    primary_names = dict.fromkeys([*(op.name for op in major_ops), *ends] or members)
    return Change(title, rules, tuple(primary_names), tuple(members))
