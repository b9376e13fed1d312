"""Finds arrays that are written in one layout and read in another, where XLA moves no data between the two."""

from collections.abc import Iterator, Sequence

from passlens.compiler.asm.hlo.shapes import parse_shape
from passlens.compiler.asm.scanner import Scanner
from passlens.compiler.errors import InputError
from passlens.compiler.ir import Module, Op, Region, TensorType, TupleType, Type
from passlens.compiler.ir.nodes import Layout
from passlens.compiler.ops import Trait, get_branch, get_loop, has_trait

from .alias_info import find_in_place_aliases
from .hazard import Hazard, get_extra_attribute

type _Expectation = tuple[Region, str, Layout, str]
"""A computation, one of its instructions, the layout in which that result is read, and a noun phrase for the reader."""


def _get_element_layout(layout: Layout, index: int) -> Layout:
    return layout[index] if isinstance(layout, tuple) and index < len(layout) else None


def _get_minor_to_major(layout: Layout, rank: int) -> list[int]:
    if not isinstance(layout, str):
        return list(reversed(range(rank)))
    return [int(dimension) for dimension in layout.partition(":")[0].split(",") if dimension]


def _find_mismatch(type: Type, written: Layout, read: Layout) -> tuple[str, ...]:
    """Return the first two dimension orders in `written` and `read` that store an array of `type` differently."""
    if written == read:
        return ()
    if isinstance(type, TupleType):
        mismatches = (
            _find_mismatch(element, _get_element_layout(written, index), _get_element_layout(read, index))
            for index, element in enumerate(type.elements)
        )
        return next(filter(None, mismatches), ())
    if not isinstance(type, TensorType) or not type.size:
        return ()
    orders = [_get_minor_to_major(layout, type.rank) for layout in (written, read)]
    old, new = ([d for d in order if d >= type.rank or type.shape[d] != 1] for order in orders)
    return tuple(f"{{{','.join(map(str, order))}}}" for order in orders) if old != new else ()


def _parse_layouts(text: str) -> tuple[int, Layout]:
    """Return the count and the layouts of the comma-separated shapes in `text`; the count is -1 if it is malformed."""
    try:
        type, layout = parse_shape(Scanner(f"({text})"))
    except InputError:
        return -1, None
    return len(type.elements) if isinstance(type, TupleType) else -1, layout


def _get_written_layout(region: Region, name: str) -> Layout:
    """Return the layout of the data in instruction `name`. Tuples move no data, so their own layouts do not count."""
    op = region.by_name[name]
    if has_trait(op, Trait.PACKS):
        return tuple(_get_written_layout(region, operand) for operand in op.operands)
    if has_trait(op, Trait.UNPACKS):
        source = region.by_name[op.operands[0]]
        if has_trait(source, Trait.PACKS):
            return _get_written_layout(region, source.operands[op.attrs["index"]])
        return _get_element_layout(_get_written_layout(region, source.name), op.attrs["index"])
    return op.layout


def _iter_call_expectations(op: Op, caller: Region, callee: Region, arguments: Sequence[str]) -> Iterator[_Expectation]:
    for argument, param in zip(arguments, callee.params):
        yield caller, argument, param.layout, f"the parameter {param.name}"
    if callee.type == op.type:
        yield callee, callee.results[0], op.layout, op.name


def _iter_expectations(op: Op, region: Region, module: Module) -> Iterator[_Expectation]:
    """Yield the layouts that `op`, an instruction of `region`, requires of its operands and of its computations."""
    if get_loop(op):
        yield region, op.operands[0], op.layout, op.name
        for callee in op.regions:
            yield from _iter_call_expectations(op, region, callee, op.operands)
    elif branch := get_branch(op):
        for index, callee in enumerate(op.regions):
            yield from _iter_call_expectations(op, region, callee, branch.get_arguments(op.operands, index))
    elif has_trait(op, Trait.INLINE):
        callee = op.regions[0] if op.regions else module.functions[op.callees[0]].body
        yield from _iter_call_expectations(op, region, callee, op.operands)
    elif constraints := op.attrs.get("operand_layouts"):
        count, layout = _parse_layouts(constraints[1:-1])
        if count == len(op.operands):
            yield from ((region, x, _get_element_layout(layout, i), op.name) for i, x in enumerate(op.operands))
    else:
        for alias in find_in_place_aliases(op):
            if alias[:3] == ((), 0, ()) and op.operands and region.by_name[op.operands[0]].type == op.type:
                yield region, op.operands[0], op.layout, op.name


def _iter_entry_expectations(module: Module) -> Iterator[_Expectation]:
    """Yield the layouts in which the runtime passes the arguments of `module`, and reads its result."""
    params, _, result = get_extra_attribute(module, "entry_computation_layout")[1:-1].partition("->")
    body = module.entries[0].body
    for names, text in ([param.name for param in body.params], params[1:-1]), (body.results, result):
        count, layout = _parse_layouts(text)
        if count == len(names):
            for index, name in enumerate(names):
                yield body, name, _get_element_layout(layout, index), "entry_computation_layout"


def _check_expectation(expectation: _Expectation, culprit: str) -> Iterator[Hazard]:
    region, name, layout, reader = expectation
    if mismatch := _find_mismatch(region.by_name[name].type, _get_written_layout(region, name), layout):
        message = f"{name} holds an array in the layout {mismatch[0]}, but {reader} reads that buffer as {mismatch[1]}"
        yield Hazard("layout", culprit, message)


class LayoutAnalysis:
    """Finds layout hazards in successive snapshots. Within one kernel, XLA indexes each operand by its own layout."""

    def __init__(self) -> None:
        self._hazards: dict[tuple[Region, ...], list[Hazard]] = {}

    def _check_region(self, module: Module, region: Region) -> list[Hazard]:
        key = region, *(function.body for function in module.find_reachable_functions(region.callees))
        if key not in self._hazards:
            hazards: list[Hazard] = []
            for op in region.ops:
                for expectation in _iter_expectations(op, region, module):
                    hazards += _check_expectation(expectation, op.name)
                if has_trait(op, Trait.CONTROL_FLOW):
                    hazards += [hazard for nested in op.regions for hazard in self._check_region(module, nested)]
            self._hazards[key] = hazards
        return self._hazards[key]

    def find_hazards(self, module: Module) -> list[Hazard]:
        """Return the hazards of the HLO `module`, whose layouts have been assigned."""
        entry = module.entries[0]
        hazards = [hazard for x in _iter_entry_expectations(module) for hazard in _check_expectation(x, x[1])]
        for function in entry, *module.find_reachable_functions(entry.body.callees):
            hazards += self._check_region(module, function.body)
        return hazards
