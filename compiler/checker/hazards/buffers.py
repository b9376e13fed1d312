"""Finds values that are overwritten while they are live, because XLA must give them and a later value one buffer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from passlens.compiler.ir import Module, Op, Region, TensorType, TupleType, Type
from passlens.compiler.ops import Trait, get_branch, get_loop, has_trait, is_pure

from .alias_info import ShapeIndex, find_in_place_aliases, is_forwarding, is_reordering_operand, parse_aliases
from .hazard import Hazard, get_extra_attribute, is_scheduled

type Position = tuple[int, ShapeIndex]
"""A parameter number, and the index of an array in that parameter."""
type Bindings = tuple[tuple[ShapeIndex, Position], ...]
"""Result arrays, each with the parameter array whose buffer it must be in."""
type SharedPositions = tuple[tuple[Position, Position], ...]
"""Parameter arrays, each with an earlier one to which the caller passes the same buffer."""
type Values = dict[ShapeIndex, "_Value"]


@dataclass(eq=False, slots=True)
class _Value:
    """One array, from its definition on."""

    op: Op
    index: ShapeIndex
    previous: "_Value | None" = None
    """The value that it overwrites in place."""
    readers: list[Op] = field(default_factory=list)
    origin: "_Value" = field(init=False)
    """The first value in its buffer."""

    def __post_init__(self) -> None:
        self.origin = self.previous.origin if self.previous else self

    def __str__(self) -> str:
        return self.op.name + "".join(f"#{index}" for index in self.index)


class _Write(NamedTuple):
    writer: Op
    value: _Value
    """The value that is overwritten."""
    description: str = "in place"
    is_version_dependent: bool = False


class _Summary(NamedTuple):
    """The effect of a computation on the buffers of its parameters."""

    read: frozenset[Position]
    written: frozenset[Position]
    forwarded: Mapping[ShapeIndex, Position]
    """The results that are a parameter array, unmodified."""
    updated: Mapping[ShapeIndex, Position]
    """The other results that are in the buffer of a parameter array."""
    hazards: Sequence[Hazard]
    """Those of this computation and of all that it calls."""


def _iter_arrays(type: Type, prefix: ShapeIndex = ()) -> Iterator[ShapeIndex]:
    """Yield the index of each array in `type` that occupies memory."""
    if isinstance(type, TupleType):
        for index, element in enumerate(type.elements):
            yield from _iter_arrays(element, (*prefix, index))
    elif isinstance(type, TensorType) and type.size:
        yield prefix


def _find_live_ops(region: Region) -> list[Op]:
    """Return the instructions of `region` that a result or an effect needs. A removed copy stays behind, unused."""
    live, needed = [], set(region.results)
    for op in reversed(region.ops):
        if op.name in needed or not is_pure(op):
            live.append(op)
            needed.update(op.operands)
    return live[::-1]


def _find_shared_positions(arguments: Sequence[Values]) -> SharedPositions:
    first: dict[_Value, Position] = {}
    arrays = (((number, index), x) for number, values in enumerate(arguments) for index, x in values.items())
    return tuple((position, first[x]) for position, x in arrays if first.setdefault(x, position) != position)


class _ComputationAnalysis:
    """Tracks the values of one computation that is not fused."""

    def __init__(self, analysis: "BufferAnalysis", module: Module, region: Region, shared: SharedPositions) -> None:
        self._analysis, self._module, self._region = analysis, module, region
        self._values = {param.name: self._define_values(param) for param in region.params}
        arguments = list(self._values.values())
        for (number, index), (first_number, first_index) in shared:
            arguments[number][index] = arguments[first_number][first_index]
        self._positions = {
            value: (number, index)
            for number, param in enumerate(region.params)
            for index, value in self._values[param.name].items()
        }
        self._writes: list[_Write] = []
        self._hazards: list[Hazard] = []
        for op in _find_live_ops(region):
            self._values[op.name] = self._visit_op(op)
        self._results = self._values[region.results[0]]

    @staticmethod
    def _define_values(op: Op) -> Values:
        return {index: _Value(op, index) for index in _iter_arrays(op.type)}

    def _visit_op(self, op: Op) -> Values:
        operands = [self._values[name] for name in op.operands]
        if has_trait(op, Trait.PACKS):
            return {(number, *index): x for number, values in enumerate(operands) for index, x in values.items()}
        if has_trait(op, Trait.UNPACKS):
            return {index[1:]: x for index, x in operands[0].items() if index[0] == op.attrs["index"]}
        if is_forwarding(op):
            return operands[0]
        if loop := get_loop(op):
            return self._visit_loop(op, op.regions[loop.body], op.regions[loop.condition or 0], operands[0])
        if branch := get_branch(op):
            self._record_reads(op, operands[:1])
            return self._visit_calls(op, [(x, branch.get_arguments(operands, i)) for i, x in enumerate(op.regions)])
        if has_trait(op, Trait.INLINE) and op.callees:
            return self._visit_calls(op, [(self._module.functions[op.callees[0]].body, operands)])
        self._record_reads(op, operands)
        if start := self._find_start(op):
            # Its kernel may read the operands until here.
            overwritten = {write.value for write in self._writes if write.writer is start}
            for value in (x for name in start.operands for x in self._values[name].values() if x not in overwritten):
                value.readers.append(op)
            return {index[1:]: x for index, x in operands[0].items() if index[0] == 1}
        results = self._define_values(op)
        for alias in find_in_place_aliases(op):
            if alias.operand_number < len(operands) and (x := operands[alias.operand_number].get(alias.operand_index)):
                self._writes.append(_Write(op, x, is_version_dependent=alias.is_through_bitcast))
                results[alias.output_index] = _Value(op, alias.output_index, x)
        return results

    def _find_start(self, op: Op) -> Op | None:
        """Return the asynchronous start that `op` completes, if it does and that is in the same computation."""
        if not has_trait(op, Trait.COMPLETES):
            return None
        start = self._region.by_name[op.operands[0]]
        while has_trait(start, Trait.IDENTITY):
            start = self._region.by_name[start.operands[0]]
        return start if start.kind.endswith("-start") else None

    @staticmethod
    def _record_reads(op: Op, operands: Sequence[Values]) -> None:
        for values in operands:
            for value in values.values():
                value.readers.append(op)

    def _summarize_callee(self, callee: Region, bindings: Bindings = (), shared: SharedPositions = ()) -> _Summary:
        summary = self._analysis.summarize_region(self._module, callee, bindings, shared)
        self._hazards += summary.hazards
        return summary

    def _visit_loop(self, op: Op, body: Region, condition: Region, state: Values) -> Values:
        summary = self._summarize_callee(body, tuple((index, (0, index)) for index in state))
        read = summary.read | self._summarize_callee(condition).read
        invariant = {i: x for i, x in state.items() if summary.forwarded.get(i) == (0, i)}
        read_invariants = {value for index, value in invariant.items() if (0, index) in read}
        self._record_reads(op, [{index: value for index, value in state.items() if (0, index) in read}])
        results, written = dict(invariant), set()
        for index, value in state.items():
            if index not in invariant:
                if value in written or value in read_invariants:
                    self._report_hazard(
                        op, f"{op.name} carries {value} twice in one buffer, and updates state {index[-1]}"
                    )
                written.add(value)
                self._writes.append(_Write(op, value, "with its loop state"))
                results[index] = _Value(op, index, value)
        return results

    def _visit_calls(self, op: Op, calls: Sequence[tuple[Region, Sequence[Values]]]) -> Values:
        """Return the results of `op`, which runs one of `calls`. All of them write a result to the same buffer."""
        summaries = [(self._summarize_callee(callee, (), _find_shared_positions(args)), args) for callee, args in calls]
        results, written = self._define_values(op), dict[_Value, None]()
        for summary, arguments in summaries:
            for number, index in summary.read:
                arguments[number][index].readers.append(op)
            written |= dict.fromkeys(arguments[number][index] for number, index in sorted(summary.written))
        for index in results:
            forwarded = [args[p[0]][p[1]] if (p := x.forwarded.get(index)) else None for x, args in summaries]
            updated = [args[p[0]][p[1]] for x, args in summaries if (p := x.updated.get(index))]
            if forwarded[0] and len(set(forwarded)) == 1:
                results[index] = forwarded[0]
            elif aliased := [*filter(None, forwarded), *updated]:
                written |= dict.fromkeys(aliased)
                results[index] = _Value(op, index, aliased[0])
        self._writes += [_Write(op, value) for value in written]
        return results

    def _report_hazard(self, op: Op, message: str) -> None:
        self._hazards.append(Hazard("interference", op.name, message))

    def _bind_results(self, bindings: Bindings, reason: str) -> None:
        """Record the writes that put each result of `bindings` into its parameter's buffer. `reason` says why."""
        params = {position: value for value, position in self._positions.items()}
        latest = {write.value.origin: write.value for write in self._writes}
        successors = {x.previous: x for values in self._values.values() for x in values.values() if x.previous}
        bound: dict[_Value, _Value] = {}
        root = self._region.by_name[self._region.results[0]]
        for index, position in bindings:
            result, param = self._results.get(index), params.get(position)
            if result is None or param is None or (origin := result.origin) is param:
                continue
            if origin in self._positions or bound.setdefault(origin, param) is not param:
                other = bound.get(origin, origin)
                self._report_hazard(
                    root, f"{root.name} puts {result} in the buffers of both {other} and {param}, {reason}"
                )
            elif has_trait(origin.op, Trait.CONSTANT):
                message = f"the constant {origin} shares the buffer of {param}, {reason}"
                self._hazards.append(Hazard("special-case", root.name, message))
            else:
                value = successors.get(latest[param], param) if param in latest else param
                self._writes.append(_Write(origin.op, value, f"with its result, {reason}"))
                self._check_own_operands(origin, value, reason)

    def _check_own_operands(self, result: _Value, overwritten: _Value, reason: str) -> None:
        """Report the instruction of `result` if it reads elements of `overwritten` that it has already written."""
        op = result.op
        for number, name in enumerate(op.operands):
            if self._values[name].get(()) is overwritten and is_reordering_operand(op, number, result.index):
                message = f"{op.name} reads {overwritten} out of order while it overwrites that buffer, {reason}"
                self._hazards.append(Hazard("special-case", op.name, message))

    def _find_ancestors(self, tracked: Sequence[Op]) -> dict[str, int]:
        """Map each instruction to the bit set of those in `tracked` that it depends on, by data or by control."""
        bits, ancestors = {op.name: 1 << number for number, op in enumerate(tracked)}, dict[str, int]()
        for op in self._region.ops:
            mask = bits.get(op.name, 0)
            for name in (*op.operands, *re.findall(r"[\w.\-]+", get_extra_attribute(op, "control-predecessors"))):
                mask |= ancestors.get(name, 0)
            ancestors[op.name] = mask
        return ancestors

    def _iter_late_reads(self) -> Iterator[tuple[_Write, Op, bool]]:
        """Yield each write with an instruction that may read the old value afterwards, and whether it surely does."""
        pairs = [(write, x) for write in self._writes for x in write.value.readers if x is not write.writer]
        if is_scheduled(self._module):
            order = {op: number for number, op in enumerate(self._region.ops)}
            yield from ((write, reader, True) for write, reader in pairs if order[reader] > order[write.writer])
        elif pairs:
            tracked = list(dict.fromkeys(op for write, reader in pairs for op in (write.writer, reader)))
            ancestors, numbers = self._find_ancestors(tracked), {op: number for number, op in enumerate(tracked)}
            for write, reader in pairs:
                if not ancestors[write.writer.name] >> numbers[reader] & 1:
                    yield write, reader, bool(ancestors[reader.name] >> numbers[write.writer] & 1)

    def _check_writes(self, read_only: set[_Value]) -> None:
        returned = set(self._results.values())
        for write in self._writes:
            clause = f"{write.writer.name} overwrites {write.value} {write.description}"
            hazard = Hazard("interference", write.writer.name, "", False, write.is_version_dependent)
            if write.value in read_only or has_trait(write.value.op, Trait.CONSTANT):
                role = "an argument that is not donated" if write.value in read_only else "a constant"
                self._hazards.append(hazard._replace(invariant="special-case", message=f"{clause}, which is {role}"))
            elif write.value in returned:
                self._hazards.append(hazard._replace(message=f"{clause}, but the old value is returned too"))
        for write, reader, is_ordered in self._iter_late_reads():
            message = (
                f"{write.writer.name} overwrites {write.value} {write.description}, "
                f"but {reader.name} {'reads' if is_ordered else 'may read'} the old value afterwards"
            )
            hazard = Hazard("interference", write.writer.name, message, not is_ordered, write.is_version_dependent)
            self._hazards.append(hazard)

    def build_summary(self, bindings: Bindings, is_entry: bool) -> _Summary:
        """Return the summary, given the `bindings` of a loop body or, if `is_entry`, of `input_output_alias`."""
        self._bind_results(bindings, "as input_output_alias requires" if is_entry else "as the loop's state requires")
        positions, donated = self._positions, {position for _, position in bindings}
        self._check_writes({value for value, position in positions.items() if is_entry and position not in donated})
        return _Summary(
            frozenset(position for value, position in positions.items() if value.readers),
            frozenset(positions[write.value] for write in self._writes if write.value in positions),
            {index: positions[x] for index, x in self._results.items() if x in positions},
            {index: positions[x.origin] for index, x in self._results.items() if x.previous and x.origin in positions},
            self._hazards,
        )


class BufferAnalysis:
    """Finds buffer hazards in successive snapshots. A computation that a pass did not change is analyzed once."""

    def __init__(self) -> None:
        self._summaries: dict[tuple[object, ...], _Summary] = {}

    def summarize_region(
        self, module: Module, region: Region, bindings: Bindings = (), shared: SharedPositions = ()
    ) -> _Summary:
        """Return the summary of `region` in `module`, whose results are in the buffers that `bindings` gives."""
        callees = [function.body for function in module.find_reachable_functions(region.callees)]
        key = region, bindings, shared, is_scheduled(module), *callees
        if key not in self._summaries:
            is_entry = region is module.entries[0].body
            self._summaries[key] = _ComputationAnalysis(self, module, region, shared).build_summary(bindings, is_entry)
        return self._summaries[key]

    def find_hazards(self, module: Module) -> Sequence[Hazard]:
        """Return the hazards of the HLO `module`, assuming that no copy will be added to it."""
        aliases = parse_aliases(module, "input_output_alias")
        bindings = tuple((alias.output_index, (alias.operand_number, alias.operand_index)) for alias in aliases)
        return self.summarize_region(module, module.entries[0].body, bindings).hazards
