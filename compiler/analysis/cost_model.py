"""Estimates the memory traffic and floating-point operations of an instruction from its types."""

import math
from collections.abc import Mapping
from functools import lru_cache

from passlens.compiler.dialects.hlo.convolution import count_convolution_flops
from passlens.compiler.dialects.hlo.dot import count_dot_flops
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT, get_constant_sizes
from passlens.compiler.ir import Op, Region, Type
from passlens.compiler.ir.types import count_elements, get_byte_size, get_static_arrays, is_shaped
from passlens.compiler.ops import DEFINITIONS, Trait, get_loop, has_trait


def _count_static_bytes(type: Type) -> int:
    return sum(map(get_byte_size, get_static_arrays(type)))


def count_bytes_accessed(op: Op, scope: Mapping[str, Op]) -> int:
    """Return the bytes of `op`'s result and distinct operands in `scope`, excluding library scratch space."""
    written = sum(map(get_byte_size, get_static_arrays(op.type)[: 1 if has_trait(op, Trait.LIBRARY) else None]))
    read = sum(_count_static_bytes(scope[name].type) for name in set(op.operands))
    return written + (min(read, written) if has_trait(op, Trait.SELECTS) else read)


def _is_arithmetic(op: Op) -> bool:
    is_exact = has_trait(op, Trait.EXACT) and not has_trait(op, Trait.COMMUTATIVE)
    return has_trait(op, Trait.ELEMENTWISE) and not is_exact and is_shaped(op.type) and op.dtype.is_inexact


def _count_thread_flops(region: Region, outer: Mapping[str, Op]) -> int:
    """Return one thread's flops. A loop with non-constant bounds counts once, and a branch as its costliest region."""
    scope, total = {**outer, **region.by_name}, 0
    for op in region.ops:
        loop = get_loop(op)
        bounds = get_constant_sizes([scope[name] for name in op.operands[:3] if loop and loop.has_bound_operands])
        trip_count = max(-((bounds[0] - bounds[1]) // bounds[2]), 0) if bounds and bounds[2] > 0 else 1
        nested = max((_count_thread_flops(inner, scope) for inner in op.regions), default=0)
        total += _is_arithmetic(op) + trip_count * nested
    return total


@lru_cache(maxsize=1 << 12)
def _count_region_flops(region: Region, is_kernel: bool = False) -> int:
    if is_kernel:
        return _count_thread_flops(region, {})
    return 0 if region.captures else sum(count_flops(op, region.by_name) for op in region.ops)


def count_flops(op: Op, scope: Mapping[str, Op]) -> int:
    """Return the flops of `op`, whose operands are in `scope`: 2 per term of a dot, and 1 per elementwise result."""
    operands, attrs = [scope[name] for name in op.operands], op.attrs
    definition = DEFINITIONS.get(op.kind)
    if definition is None:
        return 0
    if definition.has_trait(Trait.LAUNCH) and op.regions:
        thread_count = math.prod(get_constant_sizes(operands[:LAUNCH_SIZE_COUNT]))
        return thread_count * _count_region_flops(op.regions[0], is_kernel=True)
    if definition.has_trait(Trait.FUSION):
        return _count_region_flops(op.regions[0])
    if definition.count_flops:
        return definition.count_flops(op, *(x.type for x in operands)) * math.prod(map(_count_region_flops, op.regions))
    if "lhs_contracting" in attrs:
        return count_dot_flops(op, operands[0].type, op.type)
    if "labels" in attrs:
        return count_convolution_flops(op, operands[1].type, op.type)
    return count_elements(op.type) if _is_arithmetic(op) else 0
