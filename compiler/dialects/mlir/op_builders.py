"""Defines the operations of `index`, `vector` and `llvm`, whose result types are taken as declared."""

from collections.abc import Callable
from dataclasses import replace

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import DYNAMIC, MemRefType, Op, Type
from passlens.compiler.ir.types import is_shaped
from passlens.compiler.ops import Attr, Dialect, EvalContext, Trait, Value
from passlens.compiler.ops.definition import OperandIndices

from . import arith
from .memory.memref import require_single_thread

type Rule = Callable[..., Value]


def _get_declared_type(op: Op, *operands: Type) -> Type:
    return op.type


def _is_unranked(type: Type) -> bool:
    return isinstance(type, MemRefType) and not type.ranked


def _declare_attrs(names: str) -> list[Attr]:
    return [Attr(name, "raw", None, mlir=None) for name in names.split()]


def define_rule(
    dialect: Dialect, kind: str, attrs: str = "", traits: int = Trait.EXACT, writes: OperandIndices | None = ()
) -> Callable[[Rule], Rule]:
    """Return a decorator that defines `kind` in `dialect` by its evaluation rule. `attrs` names optional attributes.

    Operands that the rule cannot take raise CannotExecute.
    """

    def register_rule(rule: Rule) -> Rule:
        def evaluate_op(ctx: EvalContext, *operands: Value) -> Value:
            require_single_thread(ctx)
            try:
                value, type = rule(ctx, *operands), ctx.op.type
                if not _is_unranked(type) and is_shaped(type) and DYNAMIC not in type.shape:
                    value = value if value.shape == type.shape else value.reshape(type.shape)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise CannotExecute(f"{ctx.op.name} has operands or attributes that {kind} does not take") from error
            return value

        all_traits = traits | Trait.ANY_TYPES | Trait.DYNAMIC
        dialect.add_op(
            kind, _get_declared_type, evaluate_op, attrs=_declare_attrs(attrs), traits=all_traits, writes=writes
        )
        return rule

    return register_rule


def evaluate_as(kind: str, ctx: EvalContext, *operands: Value) -> Value:
    """Return the unrounded result of the `arith` or `math` operation `kind` on `operands`, in the type of `ctx`."""
    rule = arith.dialect.definitions[kind].evaluate
    assert rule is not None
    return rule(replace(ctx, op=replace(ctx.op, kind=kind)), *operands)


def define_equivalent(dialect: Dialect, kind: str, equivalent: str) -> None:
    """Define `kind` in `dialect` to compute what the `arith` or `math` operation `equivalent` does."""
    definition = arith.dialect.definitions[equivalent]
    rule = definition.evaluate
    assert rule is not None

    def evaluate_equivalent(ctx: EvalContext, *operands: Value) -> Value:
        return evaluate_as(equivalent, ctx, *operands)

    dialect.add_op(
        kind,
        _get_declared_type if equivalent in arith.CASTS else definition.infer,
        evaluate_equivalent if equivalent.startswith(("math.is", *arith.CASTS)) else rule,
        attrs=definition.attrs,
        traits=definition.traits,
        label=definition.label,
        unspecified=definition.unspecified,
    )
