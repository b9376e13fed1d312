"""Defines passes, and applies their rewrite rules to a module until a fixed point."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from passlens.compiler.errors import PassFailed
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ops import Trait, describe_unsupported, has_trait

from .rewriter import PassContext, Rewriter

Rule = Callable[[Op, Rewriter], Op | None]
"""Returns the instruction's replacement. A rule that returns None has not fired, unless it edited the region itself."""
_MAX_REWRITES_PER_OP = 100


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[PassContext], Module]
    """Returns the identical module object if it changes nothing."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Each option's default, which also determines its type."""


def is_any_op(owner: Op) -> bool:
    """Return True for every `owner`, so that a pass enters all regions."""
    return True


def is_outside_kernels(owner: Op) -> bool:
    """Return whether the regions of `owner` execute one instruction at a time on whole arrays."""
    return owner.kind not in ("fusion", "gpu.launch") and not has_trait(owner, Trait.COMBINERS)


def rewrite_regions(
    context: PassContext, rewrite: Callable[[Rewriter], None], should_enter: Callable[[Op], bool] = is_any_op
) -> Module:
    """Call `rewrite` once on each region whose owner passes `should_enter`, innermost first. Return the module."""
    cache: dict[Region, Region] = {}

    def rewrite_region(region: Region, owner: Op | None, outer: Rewriter | None) -> Region:
        if region not in cache:
            rewriter = Rewriter(region, context, owner, outer)
            for op in region.ops:
                if op.regions and not describe_unsupported(op) and should_enter(op):
                    regions = tuple(rewrite_region(nested, op, rewriter) for nested in op.regions)
                    if regions != op.regions:
                        with rewriter.record_rewrite("erase-unused", op):
                            rewriter.update_op(replace(op, regions=regions))
            rewriter.touched.clear()
            rewrite(rewriter)
            cache[region] = rewriter.build_region()
        return cache[region]

    module = context.module
    bodies = {
        name: f.body if f.is_external else rewrite_region(f.body, None, None) for name, f in module.functions.items()
    }
    changed = {
        name: replace(f, body=bodies[name]) for name, f in module.functions.items() if bodies[name] is not f.body
    }
    return replace(module, functions={**module.functions, **changed}) if changed else module


class Rules:
    """Rewrite rules, indexed by the kind of instruction that they match. A rule is named after its function."""

    def __init__(self) -> None:
        self._by_kind: dict[str, list[tuple[str, Rule]]] = {}

    def on(self, *kinds: str) -> Callable[[Rule], Rule]:
        """Return a decorator that registers a rule for instructions of `kinds`."""

        def register_rule(rule: Rule) -> Rule:
            for kind in kinds:
                self._by_kind.setdefault(kind, []).append((rule.__name__.replace("_", "-"), rule))
            return rule

        return register_rule

    def apply_rules(self, rewriter: Rewriter) -> None:
        """Apply the rules to the region of `rewriter` until none matches."""
        pending = deque(op.name for op in rewriter.region.ops if op.kind in self._by_kind)
        queued = set(pending)
        budget = _MAX_REWRITES_PER_OP * (len(rewriter.region.ops) + 1)
        while pending:
            name = pending.popleft()
            queued.remove(name)
            op = rewriter.find_op(name)
            if op is None or op.kind not in self._by_kind or not self._rewrite_op(op, rewriter):
                continue
            budget -= 1
            if budget < 0:
                raise PassFailed(f"its rules keep rewriting {name}")
            # Modified instructions go first, so that a chain of rewrites finishes before its users are matched.
            for name in reversed(rewriter.touched):
                if name not in queued:
                    queued.add(name)
                    pending.appendleft(name)
            rewriter.touched.clear()

    def _rewrite_op(self, op: Op, rewriter: Rewriter) -> bool:
        if (op.extra and describe_unsupported(op)) or len(rewriter.context.lineage.rewrites) >= rewriter.context.fuel:
            return False
        for name, rule in self._by_kind[op.kind]:
            rewriter.begin_rewrite(name, op)
            result = rule(op, rewriter)
            if result is not None:
                rewriter.replace_op(op, result)
            if rewriter.end_rewrite():
                return True
        return False

    def create_pass(
        self, name: str, summary: str, should_enter: Callable[[Op], bool] = is_any_op, **options: Any
    ) -> Pass:
        """Return the pass `name`, which applies these rules where `should_enter` allows. `options` are its defaults."""
        defaults = {key.replace("_", "-"): value for key, value in options.items()}
        return Pass(name, summary, lambda context: rewrite_regions(context, self.apply_rules, should_enter), defaults)
