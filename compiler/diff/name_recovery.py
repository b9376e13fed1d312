"""Restores instruction names that a compiler renumbered or that a textual format cannot represent."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ir.lineage import Lineage

from .graph_diff import have_same_head

REMOVED_SUFFIX = "~"
"""The suffix of a removed instruction whose name another instruction now has."""


def find_renames(lineage: Lineage, before: Mapping[str, Op], after: Mapping[str, Op]) -> dict[str, str]:
    """Return the old-to-new renames in `lineage`. The first copy of a removed instruction counts as its rename."""
    created = [name for rewrite in lineage.rewrites for name in rewrite.created]
    reused_names = {*created, *(new for new, old in lineage.copies.items() if new != old)}
    renames: dict[str, str] = {}
    for new, old in lineage.copies.items():
        if new not in after or old not in before:
            continue
        is_replaced = old in reused_names or old not in after
        if is_replaced or (have_same_head(before[old], after[new]) and not have_same_head(before[old], after[old])):
            renames.setdefault(old, new)
    unmatched = [
        op for name, op in before.items() if name not in renames and (name in reused_names or name not in after)
    ]
    matched_names = set(renames.values())
    surplus = {new: before[old] for new, old in lineage.copies.items() if old in before and new not in matched_names}
    renames |= _pair_duplicates(unmatched, {new: old for new, old in surplus.items() if new in after})
    return {name: name + REMOVED_SUFFIX for name in reused_names if name in before and name in after} | renames


def _pair_duplicates(removed: Iterable[Op], originals: Mapping[str, Op]) -> dict[str, str]:
    """Pair each of `removed` with a new copy of an equal instruction, since the matcher cannot tell those apart."""
    copies: dict[Hashable, list[str]] = {}
    for name, op in originals.items():
        copies.setdefault((op.kind, op.operands, op.location), []).append(name)
    pairs = {}
    for op in removed:
        candidates = copies.get((op.kind, op.operands, op.location), []) if op.operands and not op.regions else []
        if copy := next((name for name in candidates if have_same_head(op, originals[name])), None):
            candidates.remove(copy)
            pairs[op.name] = copy
    return pairs


def rename_lineage(lineage: Lineage, renames: Mapping[str, str]) -> Lineage:
    """Return `lineage` with `renames` applied to the names from before the pass."""

    def get_new_name(name: str) -> str:
        return renames.get(name, name)

    rewrites = [
        r._replace(anchor=get_new_name(r.anchor), removed=tuple(map(get_new_name, r.removed))) for r in lineage.rewrites
    ]
    return Lineage(
        rewrites,
        lineage.declines,
        {new: get_new_name(old) for new, old in lineage.copies.items() if get_new_name(old) != new},
    )


def rename_module(module: Module, renames: Mapping[str, str]) -> Module:
    """Return `module` with `renames` applied. Unaffected instructions and regions stay shared."""
    renamed_regions: dict[Region, Region] = {}

    def get_new_name(name: str) -> str:
        base, mark, rest = name.partition("#")
        return renames.get(base, base) + mark + rest

    def rename_op(op: Op) -> Op:
        new = get_new_name(op.name), tuple(map(get_new_name, op.operands)), tuple(map(rename_region, op.regions))
        return (
            op
            if new == (op.name, op.operands, op.regions)
            else replace(op, name=new[0], operands=new[1], regions=new[2])
        )

    def rename_region(old: Region) -> Region:
        if old not in renamed_regions:
            new = (
                tuple(map(rename_op, old.params)),
                tuple(map(rename_op, old.ops)),
                tuple(map(get_new_name, old.results)),
            )
            is_same = new == (old.params, old.ops, old.results)
            renamed_regions[old] = old if is_same else replace(old, params=new[0], ops=new[1], results=new[2])
        return renamed_regions[old]

    functions = {name: replace(f, body=rename_region(f.body)) for name, f in module.functions.items()}
    return replace(module, functions=functions, declarations=tuple(map(rename_op, module.declarations)))


def _list_printed_ops(region: Region) -> list[Op]:
    """Return the instructions of `region` except tuple elements, which MLIR prints as multiple results."""
    return [op for op in region.params + region.ops if op.kind != "get-tuple-element"]


def _build_name_tree(region: Region) -> list[Any]:
    return [
        [op.name, *map(_build_name_tree, op.regions)] if op.regions else op.name for op in _list_printed_ops(region)
    ]


def collect_names(module: Module) -> dict[str, list[Any]]:
    """Return each function's instruction names by position. MLIR text omits some, such as those of void ops."""
    return {name: _build_name_tree(function.body) for name, function in module.functions.items()}


def recover_names(module: Module, names: Mapping[str, list[Any]]) -> dict[str, str]:
    """Return the renames that restore `names`, a result of `collect_names`, in the reparsed `module`."""
    originals: dict[str, str] = {}

    def visit_region(region: Region, name_tree: list[Any]) -> None:
        ops = _list_printed_ops(region)
        for op, entry in zip(ops, name_tree) if len(ops) == len(name_tree) else ():
            name, nested = (entry, []) if isinstance(entry, str) else (entry[0], entry[1:])
            # The text repeats a shared region, and only its first copy can have the names.
            originals.setdefault(name, op.name)
            for inner, nested_tree in zip(op.regions, nested):
                visit_region(inner, nested_tree)

    for name, name_tree in names.items():
        if name in module.functions:
            visit_region(module.functions[name].body, name_tree)
    displaced = {op.name: op.name + REMOVED_SUFFIX for op in module.iter_ops() if op.name in originals}
    return {
        parsed_name: name
        for parsed_name, name in (displaced | {v: k for k, v in originals.items()}).items()
        if parsed_name != name
    }
