"""Attributes each hazard that reaches XLA's back end to the pass that introduced it."""

from collections.abc import Callable, Collection
from functools import cached_property

from passlens.compiler.ir import Module
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.trace.snapshot import Invariant

from .alias_info import is_forwarding
from .buffers import BufferAnalysis
from .hazard import Hazard
from .layouts import LayoutAnalysis
from .loop_annotations import find_loop_hazards


def _blame_new_alias(hazard: Hazard, before: Module, after: Module) -> Hazard:
    """Return `hazard` at the alias that gives its instruction the shared buffer, if the pass made one."""
    if hazard.invariant not in ("interference", "special-case"):
        return hazard
    old_kinds, ops = {op.name: op.kind for op in before.iter_ops()}, {op.name: op for op in after.iter_ops()}
    pending = list(ops[hazard.instruction].operands) if hazard.instruction in ops else []
    # An alias of its result puts that result in another buffer.
    pending += [op.name for op in ops.values() if is_forwarding(op) and hazard.instruction in op.operands]
    for op in (ops[name] for name in pending if name in ops):
        if is_forwarding(op) and old_kinds.get(op.name) != op.kind:
            return hazard._replace(instruction=op.name)
        if is_forwarding(op) or has_trait(op, Trait.PACKS):
            pending += [name for name in op.operands if name not in pending]
    return hazard


class HazardChecker:
    """Checks the snapshots of one compilation, in order."""

    def __init__(self, load_final_module: Callable[[], Module | None]) -> None:
        """`load_final_module` returns the module that the back end received, or None if it is missing."""
        self._load_final_module = load_final_module
        self._analyses: dict[tuple[Invariant, ...], Callable[[Module], Collection[Hazard]]] = {
            ("trip-count", "induction"): find_loop_hazards,
            ("interference", "special-case"): BufferAnalysis().find_hazards,
            ("layout",): LayoutAnalysis().find_hazards,
        }
        self._previous: tuple[Module, frozenset[Invariant], list[Hazard]] | None = None

    def find_hazards(self, module: Module, invariants: Collection[Invariant]) -> list[Hazard]:
        """Return the violations of `invariants` in the HLO `module`."""
        analyses = [analyze for checked, analyze in self._analyses.items() if any(x in invariants for x in checked)]
        return [hazard for analyze in analyses for hazard in analyze(module) if hazard.invariant in invariants]

    @cached_property
    def _final_violations(self) -> set[Invariant] | None:
        module, invariants = self._load_final_module(), [x for checked in self._analyses for x in checked]
        return {hazard.invariant for hazard in self.find_hazards(module, invariants)} if module else None

    def _reaches_backend(self, hazard: Hazard) -> bool:
        if self._final_violations is None:
            return not hazard.is_schedule_dependent
        return hazard.invariant in self._final_violations

    def find_new_hazard(self, module: Module, invariants: frozenset[Invariant]) -> Hazard | None:
        """Return a violation of `invariants` that the pass before `module` added and no later pass repairs, or None.

        A violation in the first snapshot is the program's own.
        """
        previous = self._previous
        if previous and previous[0] is module and previous[1] == invariants:
            return None
        self._previous = module, invariants, (hazards := self.find_hazards(module, invariants))
        if previous is None:
            return None
        for invariant in dict.fromkeys(hazard.invariant for hazard in hazards):
            old, new = ({x.instruction for x in xs if x.invariant == invariant} for xs in (previous[2], hazards))
            for hazard in hazards if len(new) > len(old) else ():
                is_added = hazard.invariant == invariant and hazard.instruction not in old
                # An older XLA inserts no copy for an update that it does not perform in place.
                is_known = invariant in previous[1] or not hazard.is_version_dependent
                if is_added and is_known and self._reaches_backend(hazard):
                    return _blame_new_alias(hazard, previous[0], module)
        return None
