"""Dead code elimination."""

from dataclasses import replace

from passlens.compiler.ir import Module
from passlens.compiler.ops import is_pure
from passlens.compiler.passes.rewriting.pattern_driver import Pass, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter


def _erase_unused(rewriter: Rewriter) -> None:
    region = rewriter.region
    used = {name for op in region.ops for name in op.inputs}.union(region.results)
    for op in reversed(region.ops):
        if op.name not in used and (current := rewriter.find_op(op.name)) and is_pure(current):
            with rewriter.record_rewrite("erase-unused", current):
                rewriter.erase_op(current)


def remove_unused_functions(module: Module) -> Module:
    """Return `module` without unreachable private functions. A mention in verbatim text counts as a use."""
    if len(module.functions) == 1:
        return module
    ops = [*module.iter_ops(), *module.declarations]
    mentions = " ".join(str((op.extra, op.attrs.get("template"))) for op in ops if op.extra or "template" in op.attrs)
    roots = frozenset(
        name
        for name, function in module.functions.items()
        if function.visibility != "private" or name == module.entry or name in mentions
    )
    used = {function.name for function in module.find_reachable_functions(roots)}
    kept = {name: function for name, function in module.functions.items() if name in used}
    return module if len(kept) == len(module.functions) else replace(module, functions=kept)


def _run_pass(context: PassContext) -> Module:
    return remove_unused_functions(rewrite_regions(context, _erase_unused))


PASS = Pass("dce", "Remove instructions and functions that nothing uses.", _run_pass)
