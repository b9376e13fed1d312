"""Turns one side of a region into a module that can be printed and read back on its own."""

from dataclasses import replace

from passlens.compiler.checker.regions.per_device import has_collectives
from passlens.compiler.checker.regions.region_side import RegionSide
from passlens.compiler.dialects.distributed.process_grid import COUNT_KEYS
from passlens.compiler.ir import Function, Module, NameUniquer, Op, Region, SourceMap
from passlens.compiler.ir.names import get_stem, sanitize_name
from passlens.compiler.ops import Trait, has_trait


class AnnotationRemover:
    """Removes locations, shardings and control dependencies. Regions that were shared stay shared."""

    def __init__(self) -> None:
        self._regions: dict[Region, Region] = {}

    def strip_op(self, op: Op) -> Op:
        extra = tuple(entry for entry in op.extra if "sharding" not in entry[0] and entry[0] != "control-predecessors")
        return replace(op, location="", extra=extra, regions=tuple(map(self.strip_region, op.regions)))

    def strip_region(self, region: Region) -> Region:
        if region not in self._regions:
            params, ops = (tuple(map(self.strip_op, part)) for part in (region.params, region.ops))
            self._regions[region] = replace(region, params=params, ops=ops)
        return self._regions[region]


def create_standalone_module(side: RegionSide, name: str) -> Module:
    """Return `side` as the module `name`. Instructions keep their names, for lookup in the snapshot."""
    module, remover = side.module, AnnotationRemover()
    namer = NameUniquer(op.name for op in module.iter_ops())
    names = {param.name: f"given{index}" for index, param in enumerate(side.body.params)}
    params, ops = tuple(replace(param, name=names[param.name]) for param in side.body.params), []
    for original in side.body.ops:
        op = remover.strip_op(original).substitute_inputs(names)
        if op.is_implicit and has_trait(op, Trait.UNPACKS):
            names[op.name] = f"{op.operands[0]}#{op.attrs['index']}"
        elif sanitize_name(op.name) != op.name:
            names[op.name] = namer.generate_name(sanitize_name(get_stem(op.name)))
        ops.append(replace(op, name=names.get(op.name, op.name)))
    body = Region(params, tuple(ops), tuple(names.get(x, x) for x in side.body.results), side.body.result_types)
    callees = (function for function in module.functions.values() if function.name != module.entry)
    functions = {x.name: Function(x.name, remover.strip_region(x.body), "private") for x in callees}
    entry = namer.generate_name("main") if "main" in functions else "main"
    lines = () if module.dialect == "hlo" else module.sources.tables.splitlines()
    aliases = SourceMap("\n".join(line for line in lines if not line.startswith("#loc")))
    header = tuple(entry for entry in module.extra if entry[0] in COUNT_KEYS) if has_collectives(side) else ()
    return Module(name, module.dialect, functions | {entry: Function(entry, body)}, entry, header, aliases)
