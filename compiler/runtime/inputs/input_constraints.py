"""Infers constraints on a module's inputs by backward dataflow analysis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from passlens.compiler.analysis.entry_signature import InputSlot
from passlens.compiler.ir import Literal, Module, Op, Region, TupleType, Type
from passlens.compiler.ir.types import get_shape
from passlens.compiler.limits import NESTING
from passlens.compiler.ops import Trait, get_branch, get_loop, has_trait
from passlens.compiler.runtime.interpreter.evaluator import get_unsupported_reason


class InputConstraint(NamedTuple):
    """The conditions on an array's elements under which the module's results are finite and informative."""

    bound: int | None = None
    """The elements are indices below this bound."""
    is_loop_bound: bool = False
    is_positive: bool = False
    """The elements reach a logarithm or a root, or are divisors or tolerances."""
    is_below_one: bool = False
    """The magnitude must be below 1, as for an arcsine."""
    is_above_one: bool = False
    is_definite: bool = False
    """The array is a batch of matrices that must be positive definite."""

    def merge_with(self, other: "InputConstraint") -> "InputConstraint":
        """Return the conjunction of this constraint and `other`."""
        bounds = [bound for bound in (self.bound, other.bound) if bound is not None]
        return InputConstraint(min(bounds, default=None), *(bool(a or b) for a, b in zip(self[1:], other[1:])))


type Path = tuple[int, ...]
type Constraints = dict[Path, InputConstraint]
"""The constraints on the arrays in one value, by tuple index path."""
_POSITIVE, _DEFINITE = InputConstraint(is_positive=True), InputConstraint(is_definite=True)
_FIRST_OPERAND_CONSTRAINTS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "lgamma", "digamma", "powf"), _POSITIVE),
    **dict.fromkeys(("asin", "acos", "atanh", "erf_inv", "log-plus-one", "log1p"), InputConstraint(is_below_one=True)),
    **dict.fromkeys(("acosh", "zeta"), InputConstraint(is_above_one=True)),
    **dict.fromkeys(("cholesky", "triangular-solve"), _DEFINITE),
}
_FACTORIZATIONS = ("potrf", "trsm", "getrf", "cholesky", "triangularSolve")
_DIVISIONS = ("divide", "remainder", "divsi", "divui", "remsi", "remui")
_SHIFTS = ("shift-left", "shift-right-logical", "shift-right-arithmetic", "shli", "shrsi", "shrui")
_INDEXING_KINDS = (
    "dynamic-slice",
    "dynamic-update-slice",
    "gather",
    "scatter",
    "tensor.extract",
    "memref.load",
    "conditional",
)
_PASS_THROUGH_KINDS = (
    "convert",
    "add",
    "minimum",
    "clamp",
    "index_cast",
    "extsi",
    "extf",
    "truncf",
    "addi",
    "addf",
    "real",
)
"""Operations whose operands inherit the constraint of their result."""


def infer_input_constraints(module: Module, slots: Sequence[InputSlot]) -> list[InputConstraint]:
    """Return the constraint that `module` implies for each of `slots`."""
    propagator, by_name = _ConstraintPropagator(module), {}
    for function in module.entries:
        constraints = propagator.analyze_region(function.body, (), 0)
        for param in function.body.params:
            for index, path in enumerate(_iter_paths(param.type)):
                by_name[f"{param.name}#{index}" if path else param.name] = constraints.get(param.name, {}).get(
                    path, InputConstraint()
                )
    return [by_name.get(slot.name, InputConstraint()) for slot in slots]


def _iter_paths(type: Type, path: Path = ()) -> Iterator[Path]:
    if isinstance(type, TupleType):
        for index, element in enumerate(type.elements):
            yield from _iter_paths(element, (*path, index))
    else:
        yield path


def _select_element(constraints: Constraints, index: int) -> Constraints:
    return {path[1:]: constraint for path, constraint in constraints.items() if path[:1] == (index,)}


def _split_results(constraints: Constraints, count: int) -> list[Constraints]:
    """Split the `constraints` of a packed value among a region's `count` results."""
    return [constraints] if count == 1 else [_select_element(constraints, index) for index in range(count)]


def _merge_into(into: Constraints, constraints: Constraints) -> None:
    for path, constraint in constraints.items():
        into[path] = into[path].merge_with(constraint) if path in into else constraint


def _skip_shape_ops(op: Op | None, producers: Mapping[str, Op]) -> Op | None:
    """Return the producer of `op` behind any broadcasts, reshapes and conversions."""
    while op and op.kind in ("broadcast", "reshape", "convert"):
        op = producers.get(op.operands[0])
    return op


def _get_splat_value(op: Op | None, producers: Mapping[str, Op]) -> float | None:
    op = _skip_shape_ops(op, producers)
    value = op.attrs.get("value") if op else None
    return float(value.array.real) if isinstance(value, Literal) and value.is_splat else None


def _iter_index_bounds(op: Op, shapes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """Yield the position of each index operand of `op`, and the exclusive bound of its values."""
    if op.kind in ("dynamic-slice", "dynamic-update-slice"):
        sizes = op.attrs["sizes"] if "sizes" in op.attrs else shapes[1]
        yield from enumerate((n - size + 1 for n, size in zip(shapes[0], sizes)), len(shapes) - len(shapes[0]))
    elif op.kind in ("gather", "scatter"):
        attrs, count = op.attrs, len(shapes) // 2
        kept = [d for d in range(len(shapes[0])) if d not in attrs["collapsed"] + attrs["operand_batching"]]
        window = dict(enumerate(attrs["slice_sizes"]) if op.kind == "gather" else ())
        window = window or dict(zip(kept, (shapes[-1][d] for d in attrs["window_dims"])))
        extents = [shapes[0][d] - window.get(d, 1) + 1 for d in attrs["index_map"]]
        yield count, min((extent for extent in extents if extent > 1), default=1)
    elif op.kind in ("tensor.extract", "memref.load"):
        yield from enumerate(shapes[0], 1)
    elif op.kind == "conditional":
        yield 0, len(op.regions)


def _iter_operand_constraints(op: Op, producers: Mapping[str, Op]) -> Iterator[tuple[int, InputConstraint]]:
    """Yield the constraints that `op` itself imposes, with their operand positions."""
    name, operands = op.kind.rpartition(".")[2], [producers.get(name) for name in op.operands]
    if name in _FIRST_OPERAND_CONSTRAINTS:
        yield 0, _FIRST_OPERAND_CONSTRAINTS[name]
    elif name == "power" and op.dtype.is_inexact and (_get_splat_value(operands[1], producers) or 0.5) % 1:
        yield 0, _POSITIVE
    elif name in _DIVISIONS and op.dtype.is_integer:
        yield 1, _POSITIVE
    elif name in _SHIFTS:
        yield 1, InputConstraint(op.dtype.bits)
    elif name == "custom-call" and any(word in op.attrs["target"] for word in _FACTORIZATIONS):
        yield 0, _DEFINITE
    elif name == "compare" and op.attrs["direction"] == "EQ":
        for index, other in enumerate(reversed(operands)):
            if (iota := _skip_shape_ops(other, producers)) and iota.kind == "iota":
                yield index, InputConstraint(iota.shape[iota.attrs["dimension"]])
    elif (loop := get_loop(op)) and loop.has_bound_operands:
        yield from enumerate(
            (InputConstraint(1), InputConstraint(is_loop_bound=True), InputConstraint(2, is_positive=True))
        )
    elif op.kind in _INDEXING_KINDS:
        shapes = [get_shape(x.type) for x in operands if x]
        if len(shapes) == len(operands) and min(shapes[0], default=0) >= 0:
            yield from ((index, InputConstraint(max(bound, 1))) for index, bound in _iter_index_bounds(op, shapes))


def _iter_inherited_constraints(
    op: Op, constraint: InputConstraint, producers: Mapping[str, Op]
) -> Iterator[tuple[int, InputConstraint]]:
    """Yield the operand constraints that follow from `constraint` on the result of `op`."""
    name, count = op.kind.rpartition(".")[2], len(op.operands)
    constants = [_get_splat_value(producers.get(operand), producers) for operand in op.operands[:2]]
    if has_trait(op, Trait.MOVES):
        data = count if name == "concatenate" else 2 if name == "dynamic-update-slice" else min(count, 1)
        yield from ((index, constraint) for index in range(data))
    elif name in _PASS_THROUGH_KINDS or (name == "maximum" and not any(c and c > 0 for c in constants)):
        yield from (
            (index, constraint._replace(is_above_one=constraint.is_above_one and count == 1)) for index in range(count)
        )
    elif name == "select":
        yield from ((1, constraint), (2, constraint))
    elif name == "negate" and constraint.is_below_one:
        yield 0, InputConstraint(is_below_one=True)
    elif name in ("subtract", "subi", "subf"):
        yield (1, InputConstraint(is_below_one=True)) if constants[0] and constraint.is_positive else (0, constraint)
    elif name in ("reduce", "reduce-window") and constraint.is_positive and count == 2:
        yield 0, _POSITIVE
    elif name in ("multiply", "divide", "muli", "mulf", "divf"):
        for index, factor in enumerate(reversed(constants)):
            if factor and 0 < factor < math.inf:
                scale = factor if name.startswith("mul") else 1 / factor
                yield (
                    index,
                    constraint._replace(bound=constraint.bound and math.ceil(min(constraint.bound / scale, 1 << 31))),
                )


def _infer_loop_constraints(condition: Region) -> dict[str, Constraints]:
    """Constrain the operands of `condition`: a trip count must be small, and a tolerance positive."""
    limits: dict[str, Constraints] = {}
    for op in condition.ops:
        if op.kind == "compare" and op.attrs["direction"] != "EQ":
            lesser, greater = op.operands[:: -1 if op.attrs["direction"] in ("GT", "GE") else 1]
            limits[greater] = {(): InputConstraint(is_loop_bound=True)}
            if lesser in condition.by_name and condition.by_name[lesser].dtype.is_inexact:
                limits[lesser] = {(): _POSITIVE}
    return limits


class _ConstraintPropagator:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._producers: dict[str, Op] = {}
        self._cache: dict[object, dict[str, Constraints]] = {}

    def analyze_region(
        self, region: Region, results: Sequence[Constraints], depth: int, is_condition: bool = False
    ) -> dict[str, Constraints]:
        """Return the constraints on the parameters and captures of `region`, given those on its `results`."""
        key = region, is_condition, tuple(frozenset(constraints.items()) for constraints in results)
        if key not in self._cache:
            self._cache[key] = {}
            by_name = _infer_loop_constraints(region) if is_condition else {}
            for name, constraints in zip(region.results, results):
                _merge_into(by_name.setdefault(name, {}), constraints)
            self._producers.update(region.by_name)
            for op in reversed(region.ops) if depth < NESTING.value else ():
                for name, constraints in self._propagate_to_inputs(
                    op, by_name.pop(op.name, {}), depth + 1, is_condition
                ):
                    if constraints:
                        _merge_into(by_name.setdefault(name, {}), constraints)
            self._cache[key] = by_name
        return self._cache[key]

    def _propagate_through_region(
        self, body: Region, operands: Sequence[str], constraints: Constraints, depth: int, is_condition: bool = False
    ) -> Iterator[tuple[str, Constraints]]:
        inner = self.analyze_region(body, _split_results(constraints, len(body.results)), depth, is_condition)
        for outer, name in (*zip(operands, (p.name for p in body.params)), *zip(body.captures, body.captures)):
            yield outer, inner.get(name, {})

    def _propagate_to_inputs(
        self, op: Op, constraints: Constraints, depth: int, is_condition: bool
    ) -> Iterator[tuple[str, Constraints]]:
        if has_trait(op, Trait.PACKS):
            yield from ((name, _select_element(constraints, index)) for index, name in enumerate(op.operands))
        elif has_trait(op, Trait.UNPACKS):
            yield op.operands[0], {(op.attrs["index"], *path): constraint for path, constraint in constraints.items()}
        elif has_trait(op, Trait.IDENTITY) or op.attrs.get("target") == "Sharding":
            yield from zip(op.operands, _split_results(constraints, len(op.operands)))
        elif has_trait(op, Trait.INLINE):
            body = op.regions[0] if op.regions else self._module.functions[op.attrs["callee"]].body
            yield from self._propagate_through_region(body, op.operands, constraints, depth, is_condition)
        elif (
            (loop := get_loop(op))
            and loop.condition == 0
            and not loop.forwards_results
            and not get_unsupported_reason(op)
        ):
            yield from self._propagate_through_loop(op, constraints, depth)
        else:
            for index, region in enumerate(op.regions):
                is_branch = get_branch(op) is not None
                arguments = op.operands[index + 1 :] if is_branch else op.operands * ("sdy." in op.kind)
                yield from self._propagate_through_region(region, arguments, constraints if is_branch else {}, depth)
            if not get_unsupported_reason(op):
                passed = _iter_inherited_constraints(op, constraints[()], self._producers) if () in constraints else ()
                for index, constraint in (*_iter_operand_constraints(op, self._producers), *passed):
                    if index < len(op.operands):
                        yield op.operands[index], {(): constraint}

    def _propagate_through_loop(
        self, op: Op, constraints: Constraints, depth: int
    ) -> Iterator[tuple[str, Constraints]]:
        """Apply the constraints from after the loop `op` and from its last iteration to its initial state."""
        condition, body = op.regions
        yield from zip(op.operands, _split_results(constraints, len(op.operands)))
        yield from self._propagate_through_region(condition, op.operands, {}, depth, is_condition=True)
        yield from self._propagate_through_region(body, op.operands, constraints, depth)
