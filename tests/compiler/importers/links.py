"""Links between the instructions of two snapshots, as recorded by a pass or inferred by matching."""

import random
from collections import defaultdict
from dataclasses import replace

from passlens.compiler.importers.matching import infer_lineage
from passlens.compiler.ir import Module, Region
from passlens.compiler.ir.lineage import Lineage

Link = tuple[str, str]


def scramble_names(module: Module, prefix: str, with_locations: bool = True) -> tuple[Module, dict[str, str]]:
    """Return a deep copy of `module` with random names, and the original name of each instruction."""
    original_names = list(dict.fromkeys(op.name.partition("#")[0] for op in module.iter_ops()))
    random.Random(prefix).shuffle(original_names)
    numbers = {name: f"{prefix}{number}" for number, name in enumerate(original_names)}
    copies: dict[Region, Region] = {}

    def get_new_name(name: str) -> str:
        base, mark, rest = name.partition("#")
        return numbers[base] + mark + rest

    def copy_region(region: Region) -> Region:
        if region not in copies:
            params, ops = (
                tuple(
                    replace(
                        op,
                        name=get_new_name(op.name),
                        operands=tuple(map(get_new_name, op.operands)),
                        regions=tuple(map(copy_region, op.regions)),
                        location=op.location if with_locations else "",
                    )
                    for op in part
                )
                for part in (region.params, region.ops)
            )
            copies[region] = replace(region, params=params, ops=ops, results=tuple(map(get_new_name, region.results)))
        return copies[region]

    functions = {
        name: replace(function, body=copy_region(function.body)) for name, function in module.functions.items()
    }
    return replace(module, functions=functions), {get_new_name(op.name): op.name for op in module.iter_ops()}


def get_recorded_links(before: Module, after: Module, lineage: Lineage) -> set[Link]:
    """Return the transitive links in `lineage` from instructions of `before` to those of `after`."""
    old_names, new_names = ({op.name for op in module.iter_ops()} for module in (before, after))
    successors = defaultdict(list)
    for copy, original in lineage.copies.items():
        successors[original].append(copy)
    for rewrite in lineage.rewrites:
        successors[rewrite.anchor].append(rewrite.result)
    links = set()
    for old in old_names:
        reachable = [old]
        for name in reachable:
            if name == old or name not in new_names:
                reachable += [successor for successor in successors[name] if successor not in reachable]
        links |= {(old, name) for name in reachable if name in new_names}
    return links


def infer_links(before: Module, after: Module, with_locations: bool = True) -> set[Link]:
    (a, old_names), (b, new_names) = (
        scramble_names(before, "a", with_locations),
        scramble_names(after, "b", with_locations),
    )
    lineage = infer_lineage(a, b)
    links = [(old, new) for new, old in lineage.copies.items()] + [(r.anchor, r.result) for r in lineage.rewrites]
    return {(old_names[old], new_names[new]) for old, new in links if new}
