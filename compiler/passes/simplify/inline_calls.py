"""Replaces each call by a copy of its callee's body."""

from dataclasses import replace

from passlens.compiler.ir import Module, Op, Results
from passlens.compiler.passes.rewriting.pattern_driver import Pass, Rules, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter

from .dce import remove_unused_functions

MAX_INSTRUCTIONS = 2_000_000
rules = Rules()


@rules.on("call")
def inline_call(call: Op, rewriter: Rewriter) -> Op | None:
    """Replace `call` by a copy of its callee's body, unless the callee is external or recursive."""
    context = rewriter.context
    callee = context.module.functions[call.attrs["callee"]]
    if callee.is_external:
        return None
    if callee in context.module.find_reachable_functions(callee.body.callees):
        return rewriter.decline_match(f"{callee.name} is recursive")
    if callee.body.terminator != "return":
        return rewriter.decline_match(f"{callee.name} does not end in a return")
    if len(context.lineage.copies) > MAX_INSTRUCTIONS:
        return rewriter.decline_match(f"inlining has already made {MAX_INSTRUCTIONS:,} instructions")
    names = {param.name: operand for param, operand in zip(callee.body.params, call.operands)}
    for op in callee.body.ops:
        copy = context.namer.clone_op(op, names)
        if rewriter.find_op(copy.name) is None:
            rewriter.insert_op(copy if copy.location else replace(copy, location=call.location))
            context.lineage.copies[copy.name] = op.name
    results = [rewriter[names[name]] for name in callee.body.results]
    if not isinstance(call.type, Results):
        return results[0]
    for element in rewriter.get_users(call):
        rewriter.replace_op(element, results[element.attrs["index"]])
    rewriter.erase_op(call)
    return None


def _run_pass(context: PassContext) -> Module:
    module = context.module
    # A call in a copied region, such as a loop's body, is inlined in the next iteration.
    while (inlined := rewrite_regions(replace(context, module=module), rules.apply_rules)) is not module:
        module = remove_unused_functions(inlined)
    context.lineage.declines = list(dict.fromkeys(context.lineage.declines))
    return module


PASS = Pass("inline-calls", "Replace each call by its callee's body.", _run_pass)
