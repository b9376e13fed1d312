"""Restricts two multi-device modules to a smaller mesh. Each block keeps its size, so global arrays shrink."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from passlens.compiler.dialects.distributed.device_axis import (
    STACK,
    UNSTACK,
    get_conversion_tiling,
    has_collective,
)
from passlens.compiler.dialects.distributed.device_groups import get_device_groups
from passlens.compiler.dialects.distributed.process_grid import COUNT_KEYS, count_devices, get_declared_grid
from passlens.compiler.dialects.distributed.tiling import Tiling
from passlens.compiler.errors import PasslensError
from passlens.compiler.ir import Literal, Module, Op
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.constraints import require

from .shape_shrinking import Dimension, Pair, group_dimensions, list_dimensions, resize_module

_MAX_ATTEMPTS = 48


def _iter_submeshes(count: int) -> Iterator[list[int]]:
    """Yield sets of several of `count` devices with one coordinate on an axis of prime size, major axes first."""
    for stride in (n for n in range(count // 2, 0, -1) if count % n == 0):
        size = next(n for n in range(2, count + 1) if count // stride % n == 0)
        for digit in (0, size - 1) if size < count else ():
            yield [x for x in range(count) if x // stride % size == digit]


def _restrict_tiling(tiling: Tiling, devices: Sequence[int]) -> Tiling:
    axes = [np.unique(coordinates[list(devices)], return_inverse=True) for coordinates in tiling.coordinates]
    counts = tuple(len(values) for values, _ in axes)
    tiles = np.ravel_multi_index([ranks for _, ranks in axes], counts) if axes else np.zeros(len(devices), int)
    return Tiling(counts, tuple(tiles.tolist()))


def _restrict_op(op: Op, module: Module, devices: Sequence[int]) -> Op:
    """Return `op` of `module` with the attributes for only `devices`, and its old type."""
    attrs, numbers = dict(op.attrs), {device: number for number, device in enumerate(devices)}
    require(has_trait(op, Trait.COLLECTIVE) or not has_collective(op, module, {}), "a region has a collective")
    if "replica_groups" in attrs:
        groups = ([numbers[x] for x in group if x in numbers] for group in attrs["replica_groups"])
        attrs["replica_groups"] = tuple(map(tuple, filter(None, groups)))
    if pairs := attrs.get("source_target_pairs"):
        require(all((a in numbers) == (b in numbers) for a, b in pairs), "a permute reads a device that is dropped")
        attrs["source_target_pairs"] = tuple((numbers[a], numbers[b]) for a, b in pairs if a in numbers)
    if tiling := get_conversion_tiling(op):
        tiling = _restrict_tiling(tiling, devices)
        attrs |= {"tile_counts": tiling.tile_counts, "tiles": tiling.tiles}
    return replace(op, attrs=attrs)


def _restrict_module(module: Module, devices: Sequence[int]) -> Module:
    """Return `module` on only `devices`, which keep their ids. Its types are not yet adjusted."""
    function, ops = module.entries[0], list[Op]()
    for op in function.body.ops:
        if op.kind == ("replica-id" if get_declared_grid(module)[0] > 1 else "partition-id"):
            value, type = Literal(np.array(devices), op.dtype), op.tensor.with_shape((len(devices),))
            ops.append(Op(f"{op.name}.table", "constant", type, attrs={"value": value}))
            op = Op(op.name, UNSTACK, op.type, (ops[-1].name,))
        ops.append(_restrict_op(op, module, devices))
    old, new = str(count_devices(module)), str(len(devices))
    header = tuple((key, text.replace(old, new, 1) if key in COUNT_KEYS else text) for key, text in module.extra)
    function = replace(function, body=replace(function.body, ops=tuple(ops)))
    return replace(module, functions={**module.functions, function.name: function}, extra=header)


def _get_group_size(op: Op, module: Module) -> int:
    return int(get_device_groups(op, get_declared_grid(module)).sizes.max())


def _list_split_dimensions(side: int, module: Module) -> Iterator[tuple[Dimension, Dimension | None, int]]:
    """Yield each dimension that a collective of `module` splits, its block or else None, and the number of blocks."""
    body = module.entries[0].body
    for op in (op for op in body.ops if op.operands and has_trait(op, Trait.COLLECTIVE)):
        operands = [x for name in op.operands for x in list_dimensions(side, body.by_name[name])]
        for operand, result in zip(operands, list_dimensions(side, op)):
            if op.kind in (STACK, UNSTACK):
                yield (result if op.kind == STACK else operand)[0][0], None, count_devices(module)
                continue
            tiling = get_conversion_tiling(op)
            for d, ((a, m), (b, n)) in enumerate(zip(operand, result)):
                if m != n:
                    count = tiling.tile_counts[d] if tiling else _get_group_size(op, module)
                    yield (a, b, count) if m > n else (b, a, count)


def _compute_sizes(pair: Pair) -> dict[Dimension, int]:
    """Return the sizes at which the global arrays of the restricted modules `pair` fit their blocks."""
    splits = [split for side, module in enumerate(pair) for split in _list_split_dimensions(side, module)]
    unlinked = {link for whole, block, _ in splits if block for link in ((whole, block), (block, whole))}
    groups = {dimension: group for group in group_dimensions(pair, unlinked) for dimension in group}
    sizes = {dimension: group[dimension] for dimension, group in groups.items()}
    for whole, block, count in sorted(splits, key=lambda split: sizes[split[0]]):
        factor = Fraction(count * (sizes[block] if block else 1), groups[whole][whole])
        sizes |= {dimension: math.ceil(size * min(factor, Fraction(1))) for dimension, size in groups[whole].items()}
    return sizes


def shrink_devices(pair: Pair, disagrees: Callable[[Pair], bool]) -> Pair:
    """Return the modules `pair` on the fewest devices that are found for which `disagrees` holds."""
    if any(min(get_declared_grid(module)) > 1 for module in pair):
        return pair
    candidates = _iter_submeshes(max(map(count_devices, pair)))
    for _ in range(_MAX_ATTEMPTS):
        if (devices := next(candidates, None)) is None:
            break
        with suppress(PasslensError):
            restricted = _restrict_module(pair[0], devices), _restrict_module(pair[1], devices)
            sizes = _compute_sizes(restricted)
            resized = resize_module(restricted[0], 0, sizes), resize_module(restricted[1], 1, sizes)
            if disagrees(resized):
                pair, candidates = resized, _iter_submeshes(len(devices))
    return pair
