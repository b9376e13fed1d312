"""What differs between the two sides of a region. That decides how they are evaluated, and on which inputs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from functools import cached_property

import numpy as np

from passlens.compiler.checker.regions.expression_graph import MAX_CONSTANT_SIZE, Expression, get_index
from passlens.compiler.checker.regions.loop_counters import collect_ancestors
from passlens.compiler.checker.regions.region_pair import RegionPair
from passlens.compiler.checker.regions.region_side import RegionSide, walk_expression
from passlens.compiler.ir import DType, Literal, Module, Op, Region
from passlens.compiler.ir.types import count_elements, get_dtype, is_shaped
from passlens.compiler.ops import DEFINITIONS, Trait, get_unspecified, has_trait
from passlens.compiler.ops.numerics import narrow_to_type
from passlens.compiler.ops.op_queries import is_open_ended_loop
from passlens.compiler.runtime.interpreter.devices import CPU, Platform
from passlens.compiler.runtime.interpreter.evaluator import Evaluator

from .changed_calls import find_changed_call

_MAX_LITERAL_SIZE, _MAX_MOVED_EDGES = 16, 2
_MAX_FOLD_SIZE, _MAX_FOLD_ELEMENTS = 8, 1 << 16
_MIN_TRAILING_ZEROS, _MIN_LONG_SUM = 12, 1 << 14
_MAX_ADJUSTMENT = 8
"""In roundings of the constant's type."""
_HLO_PREFIXES = ("stablehlo.", "mhlo.", "chlo.", "func.", "hlo.", "sdy.", "passlens.")
_STRUCTURAL = Trait.INLINE | Trait.PACKS | Trait.UNPACKS | Trait.CONSTANT | Trait.ALIASES


def _is_float(op: Op) -> bool:
    dtype = get_dtype(op.type)
    return dtype is not None and dtype.is_inexact


def _is_predicate(op: Op) -> bool:
    """Return whether the result of `op` is Boolean, or a scalar integer such as the index of a branch."""
    return is_shaped(op.type) and (op.dtype.kind == "bool" or (op.dtype.is_integer and not op.shape))


def _is_arithmetic(op: Op) -> bool:
    traits = DEFINITIONS[op.kind].traits if op.kind in DEFINITIONS else 0
    return not traits & _STRUCTURAL and traits & Trait.MOVES != Trait.MOVES


def _get_literals(ops: Sequence[Op]) -> dict[Literal, None]:
    return {value: None for op in ops if isinstance(value := op.attrs.get("value"), Literal)}


def _iter_float_constants(side: RegionSide) -> Iterator[tuple[str, Op]]:
    """Yield each float constant of `side`, in its branches and loops too, with each name that it has."""
    for x in side.expressions:
        for op in walk_expression(side, x):
            if has_trait(op, Trait.CONSTANT) and _is_float(op) and isinstance(op.attrs["value"], Literal):
                names = [reference.instruction for reference in x.references] if op is x.op else [op.name]
                yield from ((name, op) for name in names)


def _count_roundings(ops: Sequence[Op]) -> Counter[tuple[int, ...]]:
    """Count by format the instructions that round to a format narrower than their type."""
    formats = ((op, tuple(op.attrs.values())) for op in ops if has_trait(op, Trait.ROUNDS))
    return Counter(bits for op, bits in formats if bits[0] < op.dtype.finfo.nexp or bits[1] < op.dtype.finfo.nmant)


def _find_integer_arithmetic(region: Region) -> tuple[set[str], int]:
    """Return the float instructions in `region` that compute on integers, and how many integer results they have."""
    derived: set[str] = set()
    constants: set[str] = set()
    result_count = 0
    for op in region.ops:
        operands = [region.by_name.get(name) for name in op.operands]
        if has_trait(op, Trait.EFFECTS) or has_trait(op, Trait.CONTROL_FLOW) or not get_dtype(op.type):
            continue
        if all(name in constants for name in op.inputs) and (op.inputs or has_trait(op, Trait.CONSTANT)):
            constants.add(op.name)
        elif not _is_float(op):
            result_count += not derived.isdisjoint(op.operands)
        elif all(
            x and get_dtype(x.type) and (not _is_float(x) or x.name in derived or x.name in constants) for x in operands
        ):
            derived.add(op.name)
    return derived, result_count


def _is_float_cast(op: Op) -> bool:
    """Return whether `op` converts a number to a real float type."""
    is_conversion = len(op.operands) == 1 and has_trait(op, Trait.ELEMENTWISE | Trait.EXACT)
    return is_conversion and is_shaped(op.type) and op.dtype.kind == "float"


def _iter_integer_casts(module: Module) -> Iterator[Op]:
    """Yield the conversions in `module` that take a scalar integer to a float, or its result to another float."""
    for region in module.regions:
        sources = {name for name, op in region.by_name.items() if _is_predicate(op) and op.dtype.is_integer}
        for op in region.ops:
            if _is_float_cast(op) and op.operands[0] in sources:
                sources.add(op.name)
                yield op


class RegionAnalysis:
    """Properties of the instructions that the sides of `pair` do not share."""

    def __init__(self, pair: RegionPair) -> None:
        self.pair = pair
        self.before_ops, self.after_ops = (
            [op for x in side.expressions if x not in pair.shared for op in walk_expression(side, x)]
            for side in (pair.before, pair.after)
        )
        self.shared_ops = [op for x in pair.shared for op in walk_expression(pair.before, x)]
        self.all_ops = [*self.after_ops, *self.before_ops, *self.shared_ops]

    @cached_property
    def changed_call(self) -> str | None:
        """Why no evaluation can relate the sides, as a clause: a pass created or changed unknown code."""
        return find_changed_call(self.pair, self.before_ops, self.after_ops)

    @cached_property
    def changes_arithmetic(self) -> bool:
        """Whether more differs than data movement and float types, so that particular values may matter."""

        def summarize_expression(side: RegionSide, ops: Sequence[Op]) -> object:
            own = (x for x in side.expressions if x not in self.pair.shared)
            conversions = {x.op for x in own if _is_float_conversion(x)}
            kept = (op for op in ops if _is_arithmetic(op) and op not in conversions)
            return Counter(
                (op.kind, _is_float(op) or get_dtype(op.type), has_trait(op, Trait.ELEMENTWISE) and repr(op.attrs))
                for op in kept
            ), _get_literals(ops).keys()

        before, after = (
            summarize_expression(self.pair.before, self.before_ops),
            summarize_expression(self.pair.after, self.after_ops),
        )
        if before != after or any(map(_is_piecewise, self.before_ops)):
            return True
        return self._count_nonlinear_terms(self.pair.before) != self._count_nonlinear_terms(self.pair.after)

    def _count_nonlinear_terms(self, side: RegionSide) -> Counter[int]:
        """Count by hash the elementwise terms of `side` other than sums and products. Data movement does not count."""
        hashes: dict[Expression, int] = {}
        terms = Counter[int]()
        for x in self._list_own_expressions(side):
            inputs = [hashes.get(source, id(source)) for source in side.get_inputs(x)]
            if inputs and (not _is_arithmetic(x.op) or _is_float_conversion(x)):
                hashes[x] = inputs[0]
                continue
            hashes[x] = hash((x.op.kind, *(sorted(inputs) if has_trait(x.op, Trait.COMMUTATIVE) else inputs)))
            is_polynomial = has_trait(x.op, Trait.ADDS) or has_trait(x.op, Trait.MULTIPLIES)
            if has_trait(x.op, Trait.ELEMENTWISE) and not is_polynomial:
                terms[hashes[x]] += 1
        return terms

    def _list_own_expressions(self, side: RegionSide) -> list[Expression]:
        return [x for x in side.expressions if x not in self.pair.shared]

    @cached_property
    def is_single_edit(self) -> bool:
        """Whether one function of floats, or one constant of a comparison or a reduction, was replaced by another.

        No fact about the producers justifies that, unlike a removed guard or a signed operation that becomes unsigned.
        """
        before, after = (
            {x.key: x for x in self._list_own_expressions(side)} for side in (self.pair.before, self.pair.after)
        )
        removed, added = (a.keys() - b.keys() for a, b in ((before, after), (after, before)))
        if len(self.before_ops) != len(self.after_ops) or len(removed) != 1 or len(added) != 1:
            return False
        edit = before[removed.pop()], after[added.pop()]
        if all(has_trait(x.op, Trait.CONSTANT) for x in edit):
            return self.has_thresholds or self.has_reductions
        return all(has_trait(x.op, Trait.ELEMENTWISE) and _is_float(x.inputs[0].op) for x in edit)

    @cached_property
    def multiplies_by_mask(self) -> bool:
        """Whether a product replaces a selection, and so lets through the NaNs that its producers make."""
        before, after = (
            (
                sum(has_trait(x.op, Trait.MULTIPLIES) and _is_float(x.op) for x in own),
                sum(len(x.inputs) == 3 and has_trait(x.op, Trait.ELEMENTWISE) for x in own),
            )
            for own in map(self._list_own_expressions, (self.pair.before, self.pair.after))
        )
        return after[0] > before[0] and after[1] < before[1]

    @cached_property
    def drops_constants(self) -> bool:
        """Whether the earlier side has a constant that the later one lacks."""
        return bool(_get_literals(self.before_ops).keys() - _get_literals(self.after_ops).keys())

    @cached_property
    def has_reductions(self) -> bool:
        """Whether a changed instruction combines many elements."""
        return any(has_trait(op, Trait.COMBINERS) for op in self.before_ops + self.after_ops)

    @cached_property
    def changes_long_sum(self) -> bool:
        """Whether one term of a changed sum may be below a float32 rounding, and no change is that large by right."""
        own = [x for side in (self.pair.before, self.pair.after) for x in self._list_own_expressions(side)]
        sums = (x for x in own if x.inputs and (has_trait(x.op, Trait.COMBINERS) or "precision" in x.op.attrs))
        if not any(count_elements(x.inputs[0].op.type) >= _MIN_LONG_SUM * count_elements(x.op.type) > 0 for x in sums):
            return False
        old, new = (_get_literals([*filter(_is_float, ops)]).keys() for ops in (self.before_ops, self.after_ops))
        has_same_constants = {*list_constants([*old ^ new])} <= {0, 1} and not self.folded_constants
        # A library call has rounded attributes, and an integer may be the bits of a rounded float.
        reads_bits = (_is_float(x.inputs[0].op) and not _is_float(x.op) for x in own if x.inputs)
        return has_same_constants and not any(reads_bits) and not any(has_trait(x.op, Trait.LIBRARY) for x in own)

    @cached_property
    def has_thresholds(self) -> bool:
        """Whether a comparison or a branch can single out one value."""
        return any(map(_is_piecewise, self.all_ops))

    @cached_property
    def reduced_slice_edges(self) -> list[int]:
        """The indices at which a change may have moved the edge of what a reduction reads."""
        before, after = (
            [op for op in ops if has_trait(op, Trait.SELECTS)] for ops in (self.before_ops, self.after_ops)
        )
        if not (self.has_reductions and before + after):
            return []
        old, new = (
            {n for op in ops for value in op.attrs.values() if isinstance(value, tuple) for n in value}
            for ops in (before, after)
        )
        moved = sorted(n for n in old ^ new if isinstance(n, int)) if old and new else []
        return [-1, 0, *moved[:_MAX_MOVED_EDGES]]

    @cached_property
    def tests_non_finite(self) -> bool:
        """Whether the earlier side tests for NaN or infinity, in a changed instruction or in a predicate of one."""
        side = self.pair.before
        expressions = dict.fromkeys(pending := self._list_own_expressions(side))
        for expression in pending:
            predicates = [x for x in side.get_inputs(expression) if x in self.pair.shared and _is_predicate(x.op)]
            pending += [x for x in predicates if x not in expressions]
            expressions |= dict.fromkeys(predicates)
        ops = [op for x in expressions for op in walk_expression(side, x)]
        literals = _get_literals(self.before_ops + self.shared_ops)
        has_infinity = any(x.is_splat and abs(x.array) == math.inf for x in literals)
        old, new = ([op for op in own if has_trait(op, Trait.COMPARES)] for own in (self.before_ops, self.after_ops))
        if len(old) == len(new) and sum(map(_orders_nans, old)) > sum(map(_orders_nans, new)):
            return True
        return any(
            has_trait(op, Trait.CLASSIFIES)
            or (has_trait(op, Trait.COMPARES) and (has_infinity or len(set(op.operands)) == 1))
            for op in ops
        )

    @cached_property
    def allows_overflow(self) -> bool:
        """Whether integers wrap and indices are clamped. Outside the HLO dialects a pass may assume neither happens."""
        kinds = {op.kind for op in self.before_ops + self.shared_ops} & DEFINITIONS.keys()
        return all(DEFINITIONS[kind].mlir.startswith(_HLO_PREFIXES) for kind in kinds)

    @cached_property
    def constants(self) -> list[float]:
        """The small real constants of both sides. Those that only one side has come first."""
        before, after = _get_literals(self.before_ops), _get_literals(self.after_ops)
        changed = [x for x in (*before, *after) if (x in before) != (x in after)]
        return list_constants([*changed, *_get_literals(self.all_ops)])

    @cached_property
    def folded_constants(self) -> frozenset[Literal]:
        """The constants that the pass may have computed, with one rounding. An edit in place computes nothing."""
        fresh = _get_literals(self.after_ops).keys() - _get_literals(self.before_ops + self.shared_ops).keys()
        constants = (op for op in self.all_ops if _is_float(op) and has_trait(op, Trait.CONSTANT))
        if not fresh or all(map(_is_exact_constant, constants)):
            return frozenset()
        if not (fresh := fresh - self._find_adjusted_constants() - self._find_misrounded_constants(fresh)):
            return frozenset()
        before, after = (
            (
                [(op.kind, get_dtype(op.type)) for op in ops if _is_arithmetic(op) and _is_float(op)],
                {get_dtype(op.type) for op in ops if has_trait(op, Trait.CONSTANT)},
            )
            for ops in (self.before_ops, self.after_ops)
        )
        return frozenset(() if before == after else fresh)

    def _find_misrounded_constants(self, fresh: Set[Literal]) -> set[Literal]:
        """Return `fresh` if it is one 16-bit constant that replaces one operation and is not the nearest value."""
        dtypes = {op.dtype for op in self.after_ops if _is_float(op) and not fresh.isdisjoint(_get_literals([op]))}
        if len(fresh) != 1 or len(dtypes) != 1 or (dtype := dtypes.pop()).bits != 16:
            return set()
        folds = [x for x in self._list_own_expressions(self.pair.before) if _is_single_fold(x, dtype)]
        before, after = (
            Counter(op.kind for op in ops if _is_arithmetic(op) and not has_trait(op, Trait.ELEMENTWISE | Trait.EXACT))
            for ops in (self.before_ops, self.after_ops)
        )
        if len(folds) != 1 or before != after + Counter([folds[0].op.kind]):
            return set()
        side = RegionSide(
            self.pair.before.graph, [], sorted(collect_ancestors(folds, _MAX_FOLD_SIZE), key=get_index), folds
        )
        exact = np.asarray(Evaluator(side.module, Platform(), True).run_region(side.body, []))
        actual, nearest = next(iter(fresh)).array, narrow_to_type(CPU, exact, dtype)
        is_near = actual.shape in ((), exact.shape) and np.allclose(
            actual, exact, _MAX_ADJUSTMENT * dtype.unit_roundoff, 0
        )
        return set(fresh) if is_near and (abs(actual - exact) > abs(nearest - exact)).any() else set()

    def _find_adjusted_constants(self) -> set[Literal]:
        """Return the later constants with the name and type of an earlier one, if exact or near its value."""
        if self.pair.after.graph.module.dialect != "hlo":
            return set()
        earlier = {(name, op.type): op.attrs["value"].array for name, op in _iter_float_constants(self.pair.before)}
        return {
            op.attrs["value"]
            for name, op in _iter_float_constants(self.pair.after)
            if (old := earlier.get((name, op.type))) is not None
            and (
                _is_exact_constant(op)
                or np.allclose(op.attrs["value"].array, old, _MAX_ADJUSTMENT * op.dtype.unit_roundoff, 0)
            )
        }

    @cached_property
    def may_approximate(self) -> bool:
        """Whether the pass may have put an approximation in place of an operation. That changes their number."""
        before, after = (
            sum(_is_arithmetic(op) and not has_trait(op, Trait.ELEMENTWISE | Trait.EXACT) for op in ops)
            for ops in (self.before_ops, self.after_ops)
        )
        return before != after or bool(self.folded_constants)

    @cached_property
    def rounds_one_constant(self) -> bool:
        """Whether one operation gave one 16-bit constant, which must then be the nearest value."""
        folded = self.folded_constants
        if len(folded) != 1 or any(op.dtype.bits != 16 for op in self.after_ops if folded & _get_literals([op]).keys()):
            return False
        before, after = (self._count_rounding_ops(side) for side in (self.pair.before, self.pair.after))
        removed, added = ([DEFINITIONS[kind] for kind in x.elements()] for x in (before - after, after - before))
        if len(removed) != 1 or not removed[0].has_trait(Trait.ELEMENTWISE):
            return False
        # A quotient that joins another constant is rounded twice, unlike one that becomes a product.
        is_quotient = removed[0].arity[0] == 2 and not any(map(removed[0].has_trait, (Trait.ADDS, Trait.MULTIPLIES)))
        return [x.has_trait(Trait.MULTIPLIES) for x in added] == [True] * is_quotient

    def _count_rounding_ops(self, side: RegionSide) -> Counter[str]:
        """Count by kind the instructions that only `side` has and that round. Conversions count only of constants."""
        return Counter(
            op.kind
            for x in self._list_own_expressions(side)
            if not _is_float_conversion(x) or x.constant_size < MAX_CONSTANT_SIZE
            for op in walk_expression(side, x)
            if op.kind in DEFINITIONS and _is_arithmetic(op) and _is_float(op)
        )

    @cached_property
    def adds_loops(self) -> bool:
        """Whether the later side has more loops. A new one may stand for an operation on a whole array."""
        return sum(map(is_open_ended_loop, self.after_ops)) > sum(map(is_open_ended_loop, self.before_ops))

    @cached_property
    def drops_rounding(self) -> bool:
        """Whether an explicit rounding has moved, or is gone and no conversion to its format has replaced it."""
        dropped = _count_roundings(self.before_ops)
        if dropped and dropped == _count_roundings(self.after_ops):
            return True
        dropped -= Counter(tuple(op.attrs.values()) for op in self.after_ops if has_trait(op, Trait.ROUNDS))
        types = {op.dtype.finfo for op in self.after_ops if _is_float(op)} if dropped else set()
        return bool(dropped.keys() - {(info.nexp, info.nmant) for info in types})

    @cached_property
    def routes_integers_through_floats(self) -> bool:
        """Whether the later side computes more integer results with floats, whose rounding then changes the meaning."""
        if all(map(_is_float, self.after_ops)) or not any(map(_is_float, self.after_ops)):
            return False
        before, after = (
            sum(_find_integer_arithmetic(region)[1] for region in side.module.regions)
            for side in (self.pair.before, self.pair.after)
        )
        return after > before

    @cached_property
    def narrows_integers(self) -> bool:
        """Whether a scalar integer, such as a loop counter, is converted to a narrower float type than before."""
        if not any(not op.shape for op in self.after_ops if _is_float_cast(op)):
            return False
        earlier = [op.dtype.finfo.nmant for op in self.before_ops + self.shared_ops if _is_float(op)]
        later = (op.dtype.finfo.nmant for op in _iter_integer_casts(self.pair.after.module))
        return any(bits < min(earlier, default=0) for bits in later)

    def find_declared_precision_ops(self, side: RegionSide) -> set[str]:
        """Return the names of the instructions of `side` whose rounding is part of their meaning."""
        names = (
            {op.name for op in side.module.iter_ops() if has_trait(op, Trait.ROUNDS)} if self.drops_rounding else set()
        )
        for region in side.module.regions if self.routes_integers_through_floats else ():
            names |= _find_integer_arithmetic(region)[0]
        if self.narrows_integers:
            names |= {op.name for op in _iter_integer_casts(side.module)}
        return names

    def find_destabilized_ops(self, side: RegionSide) -> set[str]:
        """Return the sorts of `side` that may now reorder ties, if it is the later side and had stable ones before."""
        unordered = [op for op in self.after_ops if _has_unordered_ties(op)]
        replaced = [op for op in self.before_ops if unordered and op.kind == unordered[0].kind]
        if side.graph is not self.pair.after.graph or not replaced or any(map(_has_unordered_ties, replaced)):
            return set()
        return {side.names[x] for x in side.expressions if x not in self.pair.shared and _has_unordered_ties(x.op)}

    def find_determined_ops(self, side: RegionSide) -> set[str]:
        """Return the instructions of the earlier `side` whose unspecified choices explain no difference.

        The later side has the same operation on the same operands, and our evaluation makes the same choice there.
        """
        after = self.pair.after
        applied = {(x.op.kind, x.op.type, *after.get_inputs(x)) for x in after.expressions if get_unspecified(x.op)}
        return {side.names[x] for x in side.expressions if (x.op.kind, x.op.type, *side.get_inputs(x)) in applied}


def _orders_nans(op: Op) -> bool:
    return "TOTALORDER" in op.attrs.values()


def _has_unordered_ties(op: Op) -> bool:
    unspecified = get_unspecified(op)
    return unspecified is not None and unspecified.get_unordered_axis(op) is not None


def _is_exact_constant(op: Op) -> bool:
    """Return whether the mantissas of the float constant `op` end in so many zeros that none was rounded."""
    value = op.attrs["value"]
    if not isinstance(value, Literal) or op.dtype.kind != "float" or value.array.size > _MAX_LITERAL_SIZE:
        return False
    scale = 2.0 ** (op.dtype.finfo.nmant + 1 - _MIN_TRAILING_ZEROS)
    return all(not math.isfinite(x) or (math.frexp(x)[0] * scale).is_integer() for x in list_constants([value]))


def _is_float_conversion(expression: Expression) -> bool:
    op = expression.op
    if len(expression.inputs) != 1 or not has_trait(op, Trait.ELEMENTWISE | Trait.EXACT):
        return False
    return _is_float(op) and _is_float(source := expression.inputs[0].op) and source.dtype is not op.dtype


def _is_single_fold(expression: Expression, dtype: DType) -> bool:
    """Return whether `expression` is one correctly rounded operation on two constants of `dtype`."""
    op = expression.op
    if expression.constant_size > _MAX_FOLD_SIZE or len(expression.inputs) != 2:
        return False
    if not has_trait(op, Trait.ELEMENTWISE | Trait.CORRECTLY_ROUNDED) or count_elements(op.type) > _MAX_FOLD_ELEMENTS:
        return False
    return all(
        (has_trait(x.op, Trait.CONSTANT) and isinstance(x.op.attrs["value"], Literal) and x.op.dtype is dtype)
        or (_is_float_conversion(x) and x.op.dtype.bits > dtype.bits)
        or (has_trait(x.op, Trait.MOVES) and len(x.inputs) == 1)
        for x in collect_ancestors(expression.inputs, _MAX_FOLD_SIZE)
    )


def _is_piecewise(op: Op) -> bool:
    """Return whether equal sets of such operations can still differ on few inputs, as with swapped operands."""
    return has_trait(op, Trait.COMPARES) or has_trait(op, Trait.CLASSIFIES) or has_trait(op, Trait.CONTROL_FLOW)


def list_constants(literals: Sequence[Literal]) -> list[float]:
    """Return the elements of the small real `literals`, in order."""
    arrays = (x.array for x in literals if x.array.size <= _MAX_LITERAL_SIZE and x.array.dtype.kind in "fiu")
    return [value for array in arrays for value in array.reshape(-1).tolist()]


def find_constant_ops(side: RegionSide) -> set[str]:
    """Return the names of the instructions of `side` that depend on no input."""
    return {side.names[x] for x in side.expressions if x.constant_size < MAX_CONSTANT_SIZE}
