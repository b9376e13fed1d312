"""Generates a kernel's grid and integer arguments, from how the kernel uses each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from passlens.compiler.dialects.mlir.loops.cf import BLOCKS, get_source_blocks
from passlens.compiler.ir import Literal, Op, Region
from passlens.compiler.ir.types import get_shape
from passlens.compiler.ops import Trait, has_trait

GRID = (6, 3, 3)
_DESCRIPTOR_TILE_SIZE, _SCALAR_TILE_SIZE, _MAX_TILE_SIZE = 64, 2, 1 << 16
_MAX_STATIC_BOUND, _MAX_EDGE_INSTANCES = 1 << 24, 12
_STRIDE_FACTORS = (67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127, 131, 137, 139)
"""Primes, so that the rows of a tile do not overlap."""
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.ceildivsi", "arith.floordivsi")
_OTHER_DIVISIONS = ("arith.remsi", "arith.remui", "arith.divf")
_COMPARISONS = ("arith.cmpi", "arith.remsi", "arith.remui", "arith.minsi", "arith.maxsi")
_DESCRIPTOR_SHAPE_ROLES = {"tt.make_tensor_descriptor": "[0", "ttng.tensormap_create": "[1"}
_STORES = (
    *("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store", "tt.descriptor_reduce"),
    *("ttng.async_tma_copy_local_to_global", "ttng.async_tma_reduce"),
)
_LEADING_INTEGER = re.compile(r"\d{1,6}")

type _Dependence = dict[int, int]
"""By parameter index, the constant that the parameter was divided by, or 0 if it was multiplied by another one."""


class LaunchShape(NamedTuple):
    """The instances that one launch executes, and how many whole tiles precede the partial tile of each size."""

    program_ids: Sequence[tuple[int, int, int]]
    tile_count: int
    iteration_count: int
    """The `tile_count` of a size that bounds a loop."""
    has_partial_tiles: bool = True
    grid: tuple[int, int, int] = GRID


LAUNCH_SHAPES = (
    LaunchShape(((0, 1, 0), (1, 2, 1), (2, 0, 2), (5, 1, 1)), tile_count=2, iteration_count=4),
    LaunchShape(((1, 1, 1),), tile_count=1, iteration_count=1),
    # An index equals its bound here, also where a loop steps by a grid size that divides the bound.
    LaunchShape(((0, 0, 0),), tile_count=1, iteration_count=1, has_partial_tiles=False, grid=(16, 3, 3)),
    LaunchShape(((0, 0, 0), (7, 1, 1)), tile_count=3, iteration_count=2, has_partial_tiles=False, grid=(8, 3, 3)),
    LaunchShape(((0, 0, 0),), tile_count=1, iteration_count=0, has_partial_tiles=False),
    LaunchShape(((0, 0, 0),), tile_count=0, iteration_count=0),
)


class ArgumentUses:
    """What a kernel does with its parameters. An integer that neither bounds a loop nor is compared is a stride."""

    def __init__(self, body: Region, params: Sequence[Op]) -> None:
        """`body` is the legalized kernel, and `params` are its parameters as written."""
        self._params = params
        self._dependences: dict[str, _Dependence] = {param.name: {index: 1} for index, param in enumerate(body.params)}
        self._constants: dict[str, int] = {}
        self._loop_steps: dict[int, list[int]] = defaultdict(list)
        self._tile_sizes: dict[int, list[int]] = defaultdict(list)
        self._divisor_indices: set[int] = set()
        self._literals: dict[str, int] = {}
        self._static_bounds: set[int] = set()
        self._range_sizes = {1}
        self.has_atomics = False
        self.lock_indices: set[int] = set()
        """The parameters that a compare-and-swap depends on."""
        self.store_targets: list[set[int]] = []
        """For each instruction that writes global memory, the parameters that its address is known to depend on."""
        self._visit_region(body)

    def _visit_region(self, region: Region) -> None:
        for op in region.ops:
            operands = [self._dependences.get(name, {}) for name in op.operands]
            self._record_use(op, operands)
            self._dependences[op.name] = self._propagate_dependence(op, operands)

    def _record_use(self, op: Op, operands: Sequence[_Dependence]) -> None:
        if isinstance(value := op.attrs.get("value"), Literal) and op.dtype.is_integer and value.array.size == 1:
            self._literals[op.name] = int(value.array.item())
        elif op.kind == "tt.make_range":
            self._range_sizes.add(max(1, *op.shape))
        elif op.kind in (*_COMPARISONS, *_DIVISIONS, "arith.subi"):
            self._static_bounds.update(self._literals.get(name, 0) for name in op.operands)
        if op.kind in _STORES:
            self.store_targets.append(set(operands[0]))
            self.has_atomics |= "atomic" in op.kind or op.kind.endswith("reduce")
        if op.kind in _DIVISIONS + _OTHER_DIVISIONS:
            self._divisor_indices.update(operands[1])
        if op.kind == "scf.for":
            for index, divisor in operands[1].items():
                uses = self._loop_steps if divisor else self._tile_sizes
                uses[index].append(divisor * self._constants.get(op.operands[2], GRID[0]))
        elif op.kind in _COMPARISONS + _DIVISIONS:
            for index, divisor in (item for operand in operands for item in operand.items()):
                constant = self._constants.get(op.operands[1], 1) if op.kind in _DIVISIONS else 1
                self._tile_sizes[index].append(max(divisor * constant, _SCALAR_TILE_SIZE, *op.shape))
        elif op.kind in _DESCRIPTOR_SHAPE_ROLES:
            sizes = (x for x, role in zip(operands, op.attrs["roles"]) if role == _DESCRIPTOR_SHAPE_ROLES[op.kind])
            for index in (index for size in sizes for index in size):
                self._tile_sizes[index].append(_DESCRIPTOR_TILE_SIZE)
        elif op.kind == "tt.atomic_cas":
            self.lock_indices.update(operands[0])

    def _propagate_dependence(self, op: Op, operands: list[_Dependence]) -> _Dependence:
        if isinstance(value := op.attrs.get("value"), Literal) and op.dtype.is_integer and not get_shape(op.type):
            self._constants[op.name] = max(1, abs(int(value.array.item())))
        elif len(op.operands) == 1 and op.operands[0] in self._constants and has_trait(op, Trait.EXACT):
            self._constants[op.name] = self._constants[op.operands[0]]
        if op.regions:
            regions = get_source_blocks(op) if op.kind == BLOCKS else op.regions
            for region in regions:
                self._dependences.update(zip((param.name for param in region.params[::-1]), operands[::-1]))
                self._visit_region(region)
            operands = [self._dependences.get(name, {}) for region in regions for name in region.results]
        elif has_trait(op, Trait.EFFECTS) or op.kind == "arith.cmpi":
            return {}
        merged = {index: divisor for operand in operands for index, divisor in operand.items()}
        if op.kind == "arith.muli" and all(operands):
            return dict.fromkeys(merged, 0)
        factor = self._constants.get(op.operands[1], 1) if op.kind in _DIVISIONS else 1
        return {index: divisor * factor for index, divisor in merged.items()}

    def list_launches(self, has_assumptions: bool) -> list[LaunchShape]:
        """Return the launches to generate. With `has_assumptions`, or a division by one, no loop bound is zero."""
        may_skip_loops = self._loop_steps and self._divisor_indices.isdisjoint(self._loop_steps) and not has_assumptions
        launches = [x for x in LAUNCH_SHAPES if may_skip_loops or x.iteration_count or x.has_partial_tiles]
        if self._loop_steps or self._tile_sizes:
            return launches
        # The sizes are constants, as in the kernels of XLA and Inductor. Run the instances that may hold a last tile.
        bounds = [bound for bound in self._static_bounds if 1 < bound <= _MAX_STATIC_BOUND]
        ids = sorted({0, *((bound - 1) // size for bound in bounds for size in self._range_sizes)})[::-1]
        ids = ids[:: -(-len(ids) // _MAX_EDGE_INSTANCES)]
        grid = ids[0] + 1, ids[0] + 1, GRID[2]
        return [LaunchShape(tuple((x, x, 0) for x in ids), 1, 1, grid=grid), launches[0], launches[-1]]

    def generate_integer(self, index: int, shape: LaunchShape) -> int:
        """Return the value of integer parameter `index` in a launch of `shape`, a multiple of its `tt.divisibility`."""
        hint = _LEADING_INTEGER.match(dict(self._params[index].extra).get("tt.divisibility", ""))
        divisibility = max(1, int(hint[0])) if hint else 1
        seed = index if shape.has_partial_tiles else None
        if steps := self._loop_steps.get(index):
            return generate_size(min(steps), shape.iteration_count, divisibility, seed)
        if sizes := self._tile_sizes.get(index):
            return generate_size(max(sizes), shape.tile_count, divisibility, seed)
        return generate_stride(divisibility, index)


def generate_size(tile_size: int, tile_count: int, divisibility: int, seed: int | None) -> int:
    """Return a multiple of `divisibility` that is `tile_count` tiles and, with a `seed`, some part of another."""
    tile_size = min(tile_size, _MAX_TILE_SIZE)
    if seed is None:
        return -(-tile_count * tile_size // divisibility) * divisibility
    unit_count = tile_size // divisibility
    remainder = divisibility * (1 + (unit_count // 2 + seed) % (unit_count - 1)) if unit_count > 1 else 1
    return -(-(tile_count * tile_size + remainder) // divisibility) * divisibility


def generate_stride(divisibility: int, seed: int) -> int:
    """Return a multiple of `divisibility` that exceeds the width of usual tiles, and differs with `seed`."""
    return _STRIDE_FACTORS[seed % len(_STRIDE_FACTORS)] * (17 if divisibility == 1 else max(divisibility, 16))
