"""Groups instructions by their framework's name scopes, so that a scope can be folded like a fusion."""

import re
from copy import copy
from functools import lru_cache

from passlens.compiler.analysis.module_index import SCOPE, ModuleIndex, get_defining_name
from passlens.compiler.ir import Op, SourceMap, TupleType
from passlens.compiler.ops import Trait, has_trait

from .graph_diff import Diff, Status

_SCOPE_TOKEN = re.compile(r"[()/]|[^()/]+")
_SAMPLE_SIZE = 500


@lru_cache(maxsize=1 << 14)
def parse_scope_path(scope: str) -> tuple[str, ...]:
    """Split `scope`, omitting program and primitive: `jit(step)/jvp(block0/mlp)/dot` gives `jvp(block0/mlp)`."""
    parts, depth = [""], 0
    for token in _SCOPE_TOKEN.findall(scope):
        depth += (token == "(") - (token == ")")
        if token == "/" and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    inner = parts[parts[0].startswith(("jit(", "pjit(")) : -1]
    return tuple(part for part in inner if part.rstrip(")")[-1:] not in ("", "(") and part != "jit(main)")


@lru_cache(maxsize=1 << 14)
def _resolve_scope_path(sources: SourceMap, location: str) -> tuple[str, ...]:
    return parse_scope_path(sources.resolve_location(location).scope)


def _get_scope_path(index: ModuleIndex, op: Op) -> tuple[str, ...]:
    if not op.location or op.kind == "parameter":
        return ()
    return _resolve_scope_path(index.module.sources, op.location)


@lru_cache(maxsize=4)
def compute_scoped_fraction(index: ModuleIndex) -> float:
    """Return the fraction of the located instructions in `index` that have a scope, estimated from a sample."""
    located = [op for op in index.ops.values() if op.location and op.kind != "parameter"]
    sample = located[:: len(located) // _SAMPLE_SIZE + 1]
    return sum(bool(_get_scope_path(index, op)) for op in sample) / max(len(sample), 1)


def _add_scope_nodes(unscoped: ModuleIndex) -> ModuleIndex:
    index = copy(unscoped)
    index.ops, index.parents, index.children = dict(unscoped.ops), dict(unscoped.parents), dict(unscoped.children)
    index.users = dict(unscoped.users)
    members: dict[str, list[str]] = {}
    titles: dict[str, str] = {}
    for owner, names in unscoped.children.items():
        if not owner or has_trait(unscoped.ops[owner], Trait.FUSION) or has_trait(unscoped.ops[owner], Trait.COMBINERS):
            continue
        index.children[owner] = []
        for name in names:
            parent = owner
            for title in _get_scope_path(unscoped, unscoped.ops[name]):
                scope = f"{parent}/{title}".replace("#", " ")
                if scope not in members:
                    index.children[parent].append(scope)
                    index.parents[scope], index.children[scope], titles[scope] = parent, [], title
                members.setdefault(scope, []).append(name)
                parent = scope
            index.parents[name] = parent
            index.children[parent].append(name)
    for scope, names in members.items():
        inside = set(names)
        inputs = {
            value: None
            for name in names
            for value in unscoped.ops[name].inputs
            if get_defining_name(value) not in inside
        }
        attrs = {"title": titles[scope], "size": len(names)}
        index.ops[scope] = Op(scope, SCOPE, TupleType(()), tuple(inputs), attrs)
        index.users[scope] = [user for name in names for user in unscoped.users.get(name, ()) if user not in inside]
    return index


def group_by_scope(unscoped: Diff) -> Diff:
    """Return a copy of the diff `unscoped` in which each name scope is a node that encloses its instructions."""
    diff = copy(unscoped)
    diff.after = _add_scope_nodes(unscoped.after)
    diff.before = diff.after if unscoped.before is unscoped.after else _add_scope_nodes(unscoped.before)
    diff.statuses = dict(unscoped.statuses)
    for name in unscoped.statuses:
        for scope in (owner for owner in diff.iter_ancestors(name) if diff.get_op(owner).kind == SCOPE):
            status: Status = "changed" if scope in diff.before.ops else "added"
            diff.statuses[scope] = status if scope in diff.after.ops else "removed"
    return diff
