"""Constraints and index helpers shared by type inference rules. Each `require_*` raises InvalidIR if violated."""

from collections.abc import Iterable, Sequence

from passlens.compiler.errors import InvalidIR
from passlens.compiler.ir import Region, TensorType, Type
from passlens.compiler.ir.types import pack_types, types_match


def require(condition: object, message: str) -> None:
    """Raise InvalidIR with `message` unless `condition` is true."""
    if not condition:
        raise InvalidIR(message)


def require_same_type(a: Type, b: Type, role: str = "operands") -> None:
    """Require that the types `a` and `b` match. `role` names them in the error."""
    if not types_match(a, b):
        raise InvalidIR(f"the {role} must have one type, but have {a} and {b}")


def require_dimensions(dimensions: Sequence[int], rank: int, role: str = "dimensions") -> None:
    """Require that `dimensions` are distinct and in range for `rank`. `role` names them in the error."""
    if len(set(dimensions)) != len(dimensions) or not all(0 <= d < rank for d in dimensions):
        raise InvalidIR(f"the {role} {list(dimensions)} must be distinct and below the rank, {rank}")


def require_lengths(rank: int, **lists: Sequence[object]) -> None:
    """Require that each of the named `lists` has `rank` entries."""
    for name, values in lists.items():
        if len(values) != rank:
            raise InvalidIR(f"'{name}' needs {rank} entries, but has {len(values)}")


def require_param_types(region: Region, types: Sequence[Type], role: str) -> None:
    """Require that the parameters of `region` match `types`. `role` names the region in the error."""
    param_types = pack_types([param.type for param in region.params])
    if len(region.params) != len(types) or not types_match(param_types, pack_types(types)):
        raise InvalidIR(f"the {role} takes {param_types}, but is given {pack_types(types)}")


def require_result_type(region: Region, type: Type, role: str) -> None:
    """Require that the result of `region` matches `type`. `role` names the region in the error."""
    if not types_match(region.type, type):
        raise InvalidIR(f"the {role} must return {type}, but returns {region.type}")


def require_index(type: TensorType) -> None:
    """Require that `type` is an integer tensor of rank 0."""
    if type.shape or not type.dtype.is_integer:
        raise InvalidIR(f"an index must be an integer scalar, not {type}")


def take_at[T](values: Sequence[T], indices: Iterable[int]) -> tuple[T, ...]:
    """Return the elements of `values` at `indices`."""
    return tuple(values[index] for index in indices)


def get_other_dimensions(rank: int, *excluded: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions below `rank` that are in none of the `excluded` lists."""
    return tuple(d for d in range(rank) if not any(d in dimensions for dimensions in excluded))


def invert_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    """Return the inverse of `permutation`."""
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
