"""Evaluates instructions whose operands are all constants."""

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op
from passlens.compiler.ops import DEFINITIONS, Trait, is_pure
from passlens.compiler.passes.rewriting.matchers import get_literal, is_static
from passlens.compiler.passes.rewriting.pattern_driver import Rules
from passlens.compiler.passes.rewriting.rewriter import Rewriter
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

MAX_ELEMENTS = 1 << 12
rules = Rules()
# A broadcast is smaller than its folded value, and a loop may not terminate.
_FOLDABLE_KINDS = [
    kind
    for kind, definition in DEFINITIONS.items()
    if kind != "broadcast" and (not definition.regions or definition.has_trait(Trait.COMBINERS))
]


@rules.on(*_FOLDABLE_KINDS)
def fold_constant(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite `op` to a constant if all its inputs are constants, evaluating at declared precision."""
    inputs = [rewriter[name] for name in op.inputs]
    if not inputs or not all(map(get_literal, inputs)) or not is_static(op, *inputs) or not is_pure(op):
        return None
    if max(x.tensor.size for x in (op, *inputs)) > MAX_ELEMENTS:
        return rewriter.decline_match(f"it involves over {MAX_ELEMENTS:,} elements")
    evaluator = Evaluator(rewriter.context.module, Platform(target=rewriter.context.target))
    producers = {x.name: x for x in inputs}
    try:
        with np.errstate(all="ignore"):
            value = evaluator.evaluate_op(op, {x.name: evaluator.evaluate_op(x, {}, {}) for x in inputs}, producers)
    except CannotExecute as error:
        return rewriter.decline_match(str(error))
    if value.dtype.kind in "fc" and np.isnan(value).any():
        return rewriter.decline_match("the result is NaN, whose payload the text format does not preserve")
    return rewriter.create_constant(value, op.tensor)


PASS = rules.create_pass("constant-folding", "Evaluate instructions whose operands are all constants.")
