"""The program instances of one launch, executing in lockstep as one array axis.

A tensor has a leading axis with one entry for each instance, or of size 1 if it is uniform. A scalar has that axis, or
is a 0-d array.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from passlens.compiler.dialects.mlir.view_shapes import GENERAL
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op, Shape, Type
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.definition import Evaluation

from .global_memory import GlobalMemory, create_keys
from .shared_memory import SharedMemory

_SYNTAX_ATTRS = (Attr("roles", "raw", (), mlir=None), Attr("words", "raw", (), mlir=None))
"""From the custom form: the keyword or bracket before each operand, and all its keywords and literals in order."""


class Instances:
    """The evaluator's `threads` inside a Triton kernel."""

    def __init__(
        self, xp: Any, program_ids: Sequence[Sequence[int]], grid: Sequence[int], memory: GlobalMemory
    ) -> None:
        self.xp, self.count, self.grid, self.memory = xp, len(program_ids), grid, memory
        self.program_ids = xp.asarray(program_ids, "i4")
        self.shared = SharedMemory(xp, self.count)
        self.tensor_maps: dict[int, Array] = {}
        """The descriptors that the kernel created in scratch memory, by address."""
        self.dot_results: dict[int, tuple[Array, Array]] = {}
        """By its `id`, each result of an asynchronous dot, with the dot's number in the queue of each instance."""
        self.mask: Array | None = None
        """The active instances; None if all are active."""

    def apply_mask(self, condition: Array) -> Array:
        """Return `condition`, cleared in the inactive instances."""
        return condition if self.mask is None else condition & self.mask

    def merge_values(self, condition: Array, new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
        """Return `new` in the instances in which `condition` is true, and `old` in the others."""
        merged = [
            a if a is b else self.xp.where(append_axes(condition, max(a.ndim, condition.ndim)), a, b)
            for a, b in zip(new, old)
        ]
        for value, a, b in zip(merged, new, old):
            if id(a) in self.dot_results or id(b) in self.dot_results:
                numbers = self.xp.where(condition, self.get_dot_numbers(a), self.get_dot_numbers(b))
                self.dot_results[id(value)] = value, numbers
        return merged

    def get_dot_numbers(self, value: Array) -> Array:
        """Return, for each instance, the number of the asynchronous dot that computes `value`, or 0."""
        return self.dot_results.get(id(value), (value, 0))[1]

    def broadcast_value(self, value: Array) -> Array:
        """Return `value` with one entry for each instance."""
        return self.xp.broadcast_to(value, (self.count, *value.shape[1:]))

    def get_rows(self, predicate: Array | None = None) -> Array:
        """Return the indices of the active instances in which the scalar `predicate`, if any, is true."""
        active = self.apply_mask(self.xp.ones(self.count, bool))
        return self.xp.flatnonzero(active if predicate is None else active & predicate)

    def select_elements(self, pointers: Array, mask: Array | None) -> tuple[Array, Array]:
        """Return which elements of `pointers` the active instances access under `mask`, and their memory keys."""
        pointers = self.broadcast_value(pointers)
        selected = append_axes(self.apply_mask(self.xp.ones(self.count, bool)), pointers.ndim)
        selected = self.xp.broadcast_to(selected if mask is None else selected & mask, pointers.shape)
        return selected, create_keys(pointers, append_axes(self.xp.arange(self.count), pointers.ndim))[selected]


def append_axes(value: Array, ndim: int) -> Array:
    """Return `value` with trailing axes of size 1, up to `ndim` axes in all."""
    return value.reshape(value.shape + (1,) * (ndim - value.ndim))


def reshape_tile(value: Array, shape: Shape) -> Array:
    """Return `value` with `shape` after its instance axis."""
    return value.reshape(len(value) if value.ndim else 1, *shape)


def get_instances(ctx: EvalContext) -> Instances:
    """Return the instances that execute the instruction of `ctx`, or raise CannotExecute outside a launch."""
    if not isinstance(ctx.evaluator.threads, Instances):
        raise CannotExecute(f"{ctx.op.name} belongs to a Triton kernel, but is outside one")
    return ctx.evaluator.threads


def get_word(ctx: EvalContext, index: int, choices: Sequence[str] | None = None) -> str:
    """Return keyword or literal `index` of the custom form of `ctx.op`, which must be one of `choices`, if given."""
    words = ctx.attrs["words"]
    if index >= len(words) or (choices is not None and words[index] not in choices):
        raise CannotExecute(f"Passlens does not know this form of '{ctx.op.kind}' ({ctx.op.name})")
    return str(words[index])


def group_operands(ctx: EvalContext, operands: Sequence[Array]) -> dict[str, list[Array]]:
    """Return `operands` by role: the keyword before them, `[0`, `[1`, ... in brackets, or else the empty string."""
    if len(ctx.attrs["roles"]) != len(operands):
        raise CannotExecute(f"Passlens does not know the generic form of '{ctx.op.kind}' ({ctx.op.name})")
    groups: dict[str, list[Array]] = {}
    for role, operand in zip(ctx.attrs["roles"], operands):
        groups.setdefault(role, []).append(operand)
    return groups


def declare_ignored_attrs(names: str) -> list[Attr]:
    """Return optional attributes with the space-separated `names`, which do not affect evaluation."""
    return [Attr(name, "raw", None) for name in names.split()]


def _infer_declared_type(op: Op, *operands: Type) -> Type:
    return op.type


def define_ops(
    dialect: Dialect, *kinds: str, attrs: Sequence[Attr] = (), traits: int = GENERAL, regions: tuple[str, ...] = ()
) -> Callable[[Evaluation], Evaluation]:
    """Return a decorator that defines `kinds` in `dialect` by one rule, whose parameters give their arity."""

    def register_rule(rule: Evaluation) -> Evaluation:
        def evaluate_in_launch(ctx: EvalContext, *operands: Value) -> Value:
            get_instances(ctx)
            return rule(ctx, *operands)

        code = rule.__code__
        arity_limit = 1 << 30 if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        for kind in kinds:
            register = dialect.define_op(kind, attrs=[*_SYNTAX_ATTRS, *attrs], traits=traits, regions=regions)
            definition = register(_infer_declared_type)
            definition.arity = range(code.co_argcount - 1 - len(rule.__defaults__ or ()), arity_limit)
            definition.define_eval(evaluate_in_launch)
        return rule

    return register_rule
