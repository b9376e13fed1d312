"""Makes the device an index of a region that contains collectives. Any other region means the same on each device.

A boundary value that can differ between devices gets a leading device dimension, and so does a root.
"""

from collections.abc import Collection
from weakref import WeakKeyDictionary

from passlens.compiler.dialects.distributed.annotations import get_shardings, parse_manual_positions
from passlens.compiler.dialects.distributed.device_axis import (
    SHARD,
    STACK,
    UNSHARD,
    UNSTACK,
    create_shard_op,
    gives_uniform_result,
    has_collective,
)
from passlens.compiler.dialects.distributed.process_grid import count_devices, get_declared_grid, is_partitioned
from passlens.compiler.dialects.distributed.tiling import Tiling
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Module, Op, Region, TensorType
from passlens.compiler.ops import Trait, has_trait

from .expression_graph import Expression, ExpressionGraph
from .operation_keys import compute_operation_key
from .region_side import RegionSide

_PER_DEVICE_VALUES: WeakKeyDictionary[ExpressionGraph, set[Expression]] = WeakKeyDictionary()


def _can_differ(op: Op, module: Module, has_differing_input: bool, known: dict[Region, bool]) -> bool:
    """Return whether the value of `op` can differ between the devices of `module`."""
    if not has_collective(op, module, known):
        return has_differing_input
    try:
        return not gives_uniform_result(op, get_declared_grid(module))
    except CannotExecute:
        return True


def _find_per_device_values(graph: ExpressionGraph) -> set[Expression]:
    """Return the values that can differ between devices. A `shard_map` promises that its results do not."""
    if graph not in _PER_DEVICE_VALUES:
        _PER_DEVICE_VALUES[graph] = found = set[Expression]()
        known, count = dict[Region, bool](), -1
        while count < len(found):
            count = len(found)
            for x in graph.expressions:
                if x.control and x.arguments:
                    is_found = not found.isdisjoint((*x.arguments, *x.control.guards))
                else:
                    is_found = _can_differ(x.op, graph.module, not found.isdisjoint(x.inputs), known)
                if is_found and x.op.kind != UNSHARD:
                    found.add(x)
    return _PER_DEVICE_VALUES[graph]


def has_collectives(side: RegionSide) -> bool:
    """Return whether what `side` computes depends on the device that runs it, or on other devices."""
    known: dict[Region, bool] = {}
    return any(has_collective(x.op, side.get_owner(x).module, known) for x in side.expressions)


def _create_expression(op: Op, *inputs: Expression) -> Expression:
    return Expression(op, compute_operation_key(op), inputs, -1, is_leaf=not inputs)


def _get_stacked_type(value: Expression, device_count: int) -> TensorType:
    return value.op.tensor.with_shape((device_count, *value.op.shape))


def _find_manual_positions(value: Expression) -> tuple[int, ...] | None:
    """Return each device's position on the axes of a `shard_map` around `value`. Along the others, it is the same."""
    if value.op.kind == SHARD:
        return value.op.attrs["tiles"]  # type: ignore[no-any-return]
    while has_trait(value.op, Trait.UNPACKS):
        value = value.inputs[0]
    shardings = filter(None, get_shardings(value.control.op if value.control else value.op))
    return next(filter(None, map(parse_manual_positions, shardings)), None)


class DeviceIndexer:
    """Adds the device dimension to the sides `before` and `after` of a region, which has `value_count` value roots."""

    def __init__(self, before: RegionSide, after: RegionSide, value_count: int) -> None:
        self._device_count = count_devices(after.graph.module)
        self.boundary = list(before.boundary)
        self._rows: dict[Expression, Expression] = {}
        self.shared: list[Expression] = []
        """The new expressions that both sides contain."""
        is_partitioning = is_partitioned(after.graph.module) and not is_partitioned(before.graph.module)
        for position, value in enumerate(before.boundary):
            if isinstance(value.op.type, TensorType) and value in _find_per_device_values(after.get_owner(value)):
                positions = _find_manual_positions(value) if is_partitioning else None
                self.boundary[position], *conversions = self._create_rows(value, positions)
                self._rows[value] = conversions[-1]
                self.shared += conversions
        differing = [self._find_differing_values(side) for side in (before, after)]
        self.stacked_roots = frozenset(
            position
            for position, (old, new) in enumerate(zip(before.roots[:value_count], after.roots))
            if (old in differing[0] or new in differing[1])
            and isinstance(old.op.type, TensorType)
            and isinstance(new.op.type, TensorType)
        )
        """The positions of the roots that got the dimension."""
        self.before, self.after = map(self._convert_side, (before, after), differing)

    def _create_rows(self, value: Expression, positions: tuple[int, ...] | None) -> list[Expression]:
        """Return a parameter with a row for each device or each of their `positions`, and what selects the own row."""
        name, type = value.op.name, value.op.tensor
        count = len(set(positions)) if positions and len(positions) == self._device_count else self._device_count
        stacked = _create_expression(Op(f"{name}#devices", "parameter", _get_stacked_type(value, count)))
        if positions is None or count == self._device_count:
            return [stacked, _create_expression(Op(name, UNSTACK, type, (stacked.op.name,)), stacked)]
        row = _create_expression(
            create_shard_op(f"{name}#row", stacked.op, Tiling((count, *(1,) * type.rank), positions)), stacked
        )
        return [stacked, row, _create_expression(Op(name, "reshape", type, (row.op.name,)), row)]

    def _find_differing_values(self, side: RegionSide) -> set[Expression]:
        found, known = set(self._rows), dict[Region, bool]()
        for x in side.expressions:
            if _can_differ(x.op, side.get_owner(x).module, not found.isdisjoint(side.get_inputs(x)), known):
                found.add(x)
        return found

    def _stack_root(self, root: Expression, can_differ: bool) -> Expression:
        name, type = f"{root.op.name}#devices", _get_stacked_type(root, self._device_count)
        if can_differ:
            return _create_expression(Op(name, STACK, type, (root.op.name,)), root)
        attrs = {"dimensions": tuple(range(1, type.rank))}
        return _create_expression(Op(name, "broadcast", type, (root.op.name,), attrs), root)

    def _convert_side(self, side: RegionSide, differing: Collection[Expression]) -> RegionSide:
        rows, roots = self._rows, [self._rows.get(root, root) for root in side.roots]
        stacked = {n: self._stack_root(roots[n], side.roots[n] in differing) for n in sorted(self.stacked_roots)}
        pairs = (pair for x in side.expressions for pair in zip(x.inputs, side.get_inputs(x)))
        return side.replace_parts(
            self.boundary,
            [*self.shared, *side.expressions, *stacked.values()],
            [stacked.get(position, root) for position, root in enumerate(roots)],
            {source: rows.get(resolved, resolved) for source, resolved in pairs},
        )
