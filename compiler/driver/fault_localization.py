"""Localizes a finding: the culprit's label, enclosing instructions, source location and faulty rewrite."""

import math
from collections.abc import Callable, Sequence
from itertools import islice

from passlens.compiler.ir import Module, Op, Region, locations
from passlens.compiler.ir.lineage import INFERRED, Lineage, Rewrite
from passlens.compiler.ir.names import ValueReference
from passlens.compiler.ir.types import TupleType
from passlens.compiler.ops import Trait, get_label, get_loop, has_trait
from passlens.compiler.trace.report import (
    FindingReport,
    InstructionReference,
    OperandValue,
    PrecisionLossReport,
    SampledElement,
    SourceLocation,
    Widening,
)
from passlens.compiler.trace.step import Culprit, PrecisionLoss, Step

_MAX_USERS = 8


class ParentIndex:
    """Maps each instruction of a module to its region and its enclosing instructions."""

    def __init__(self, module: Module, call_sites: Sequence[str] = ()) -> None:
        """A function that has several callers belongs to the first of them in `call_sites`."""
        self._sources = module.sources
        self._regions = {op.name: region for region in module.regions for op in region.by_name.values()}
        self._owners: dict[Region, Op] = {}
        self._callers = [op for region in module.regions for op in region.ops if op.regions or op.callees]
        for op in (*self._callers, *filter(None, map(self.get_op, reversed(call_sites)))):
            self._owners |= dict.fromkeys([*op.regions, *(module.functions[f].body for f in op.callees)], op)

    def get_source_name(self, name: str) -> str:
        """Return `name` without the suffixes that execution added."""
        return ValueReference.from_name(name).instruction

    def get_op(self, name: str) -> Op | None:
        """Return the instruction `name`, or None."""
        return self._regions[name].by_name[name] if name in self._regions else None

    def get_enclosing_ops(self, name: str) -> list[Op]:
        """Return the fusions, loops and calls that enclose instruction `name`, innermost first."""
        enclosing: list[Op] = []
        while name in self._regions and (owner := self._owners.get(self._regions[name])) and owner not in enclosing:
            enclosing.append(owner)
            name = owner.name
        return enclosing

    def find_source_location(self, name: str) -> locations.SourceLocation | None:
        """Return the source location of `name` or, if it has none, of its nearest user or enclosing op."""
        downstream: dict[str, Op] = {}
        for op in self._regions[name].by_name.values() if name in self._regions else ():
            if op.name == name or not downstream.keys().isdisjoint(op.inputs):
                downstream[op.name] = op
        nearest = *islice(downstream.values(), _MAX_USERS), *self.get_enclosing_ops(name)
        sources = (self._sources.resolve_location(op.location) for op in nearest if op.location)
        source = next((source for source in sources if source.file), None)
        if source is None:
            return None
        for owner in self.get_enclosing_ops(name):
            position = self._sources.resolve_location(owner.location or "")
            calls = (op for op in self._callers if op.callees and op.callees == owner.callees and op.location)
            # JAX gives the instructions of its own functions, such as `where`, the position of the first call.
            if position.file and any(
                self._sources.resolve_location(op.location or "")[1:4] == source[1:4] for op in calls
            ):
                source = position._replace(scope=source.scope)
            # The stack of an instruction in a nested `jit` starts at that function.
            if not source.user_position:
                source = source._replace(caller=position.user_position)
        return source


def find_contributing_rewrites(lineage: Lineage, name: str) -> list[int]:
    """Return the indices of the rewrites in `lineage` that `name` transitively derives from, in order."""
    names, indices = {name}, []
    for index, rewrite in reversed([*enumerate(lineage.rewrites)]):
        if rewrite.rule != INFERRED and (rewrite.result in names or not names.isdisjoint(rewrite.created)):
            indices.append(index)
            names.update((rewrite.anchor, *rewrite.removed, *rewrite.created))
    return indices[::-1]


def find_faulty_rewrite(step: Step, name: str, is_wrong: Callable[[Module, Lineage], bool]) -> Rewrite | None:
    """Return the first rewrite behind `name` after which `is_wrong` holds, by replaying the pass of `step`."""
    rewrite_indices, replay = find_contributing_rewrites(step.lineage, name), step.snapshot.replay
    for index in rewrite_indices[:-1] if replay else ():
        if replay and is_wrong(*replay(index + 1)):
            return step.lineage.rewrites[index]
    return step.lineage.rewrites[rewrite_indices[-1]] if rewrite_indices else None


def _list_samples(culprit: Culprit) -> tuple[SampledElement, ...]:
    name, samples = culprit.samples or ("", ())
    return tuple(SampledElement(instruction=name, element=x.element, before=x.before, after=x.after) for x in samples)


def _get_tuple_position(name: str | None, part: tuple[int, ...]) -> tuple[int, ...]:
    """Return the position of `part` of the value `name`, such as `pair#1`, in its instruction's tuple."""
    return ValueReference.from_name(name or "").part + part


def describe_culprit(step: Step, culprit: Culprit | None, before: Module | None = None) -> FindingReport:
    """Return the report of `culprit` in `step`. `before` is the module that contains its counterpart."""
    culprit = culprit or Culprit()
    index = ParentIndex(step.module, culprit.call_sites)
    name = index.get_source_name(culprit.instruction) if culprit.instruction else None
    op, difference = index.get_op(name or ""), culprit.difference
    counterpart, source = culprit.counterpart, index.find_source_location(name or "")
    if counterpart and before:
        counterpart = (earlier := ParentIndex(before)).get_source_name(counterpart)
        source = source or earlier.find_source_location(counterpart)
    enclosing = index.get_enclosing_ops(name or "")
    is_unnamed = op and has_trait(op, Trait.LIBRARY) and not op.name.startswith(get_label(op))
    return FindingReport(
        step=step.index,
        pass_name=step.pass_name,
        snapshot=step.snapshot.file,
        instruction=name,
        label=get_label(op) if op and is_unnamed else name,
        inside=tuple(owner.name for owner in enclosing),
        turn=culprit.iteration if culprit.iteration or any(map(get_loop, enclosing)) else None,
        counterpart=counterpart,
        part=_get_tuple_position(culprit.instruction, culprit.part) if op and isinstance(op.type, TupleType) else (),
        counterpart_part=_get_tuple_position(culprit.counterpart, culprit.counterpart_part),
        element=difference.element if difference else None,
        before=(difference.before or None) if difference else None,
        after=difference.after if difference else None,
        samples=_list_samples(culprit),
        cause=culprit.cause,
        operands=tuple(
            OperandValue(instruction=index.get_source_name(operand), value=value) for operand, value in culprit.operands
        ),
        source=SourceLocation(**source._asdict()) if source else None,
    )


def describe_precision_loss(step: Step, loss: PrecisionLoss) -> PrecisionLossReport:
    """Return the report of `loss`, which was found in the module of `step`."""
    index, instructions = ParentIndex(step.module, loss.culprit.call_sites), []
    for name in dict.fromkeys(map(index.get_source_name, loss.widened)):
        source = index.find_source_location(name)
        instructions.append(
            InstructionReference(instruction=name, source=SourceLocation(**source._asdict()) if source else None)
        )
    widening = Widening(
        type=loss.wide_type, instructions=tuple(instructions), error=loss.widened_error, is_minimal=loss.is_minimal
    )
    return PrecisionLossReport(
        **vars(describe_culprit(step, loss.culprit)),
        output=loss.output,
        error=loss.error if math.isfinite(loss.error) else None,
        widening=widening if instructions else None,
    )


def find_candidate_steps(steps: Sequence[Step], since: int | None) -> list[Step]:
    """Return the steps after `since` that may have caused the last step's divergence."""
    candidates = steps[-1:] if since is None else steps[since + 1 :]
    return [step for step in candidates if step.changed or step.snapshot.module is None or step is steps[-1]]
