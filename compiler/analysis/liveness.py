"""Live ranges of tensor values, and the peak memory of a schedule."""

from collections.abc import Callable, Sequence

from passlens.compiler.ir import Op, Region, TensorType
from passlens.compiler.ir.types import get_byte_size, iter_leaves
from passlens.compiler.ops import Trait, has_trait


def count_result_bytes(op: Op) -> int:
    """Return the size in bytes of the statically shaped tensors that `op` returns."""
    return sum(get_byte_size(type) for type in iter_leaves(op.type) if isinstance(type, TensorType) and type.is_static)


class Liveness:
    def __init__(self, region: Region, measure: Callable[[Op], int] = count_result_bytes) -> None:
        """`measure` gives the size of an instruction's result."""
        computed = (op for op in region.ops if op.kind != "constant")
        self.sizes = {op.name: measure(op) for op in computed if not has_trait(op, Trait.ALIASES)}
        """The size in bytes of each instruction that allocates its result."""
        owners: dict[str, frozenset[str]] = {name: frozenset([name]) for name in self.sizes}
        self.reads: dict[str, frozenset[str]] = {}
        """For each instruction, the instructions that own the memory that it reads."""
        for op in region.ops:
            self.reads[op.name] = frozenset[str]().union(*(owners.get(name, ()) for name in op.inputs))
            owners.setdefault(op.name, self.reads[op.name])
        self.live_out = frozenset[str]().union(*(owners.get(name, ()) for name in region.results))

    def compute_last_uses(self, order: Sequence[Op]) -> list[list[str]]:
        """Return, for each instruction in the schedule `order`, the values that are dead after it."""
        seen, last_uses = set(self.live_out), []
        for op in reversed(order):
            last_uses.append(sorted(({op.name} & self.sizes.keys() | self.reads[op.name]) - seen))
            seen.update(last_uses[-1])
        return last_uses[::-1]

    def compute_peak_bytes(self, order: Sequence[Op]) -> int:
        """Return the maximum number of live bytes under the schedule `order`."""
        live_bytes = peak_bytes = 0
        for op, last_uses in zip(order, self.compute_last_uses(order)):
            live_bytes += self.sizes.get(op.name, 0)
            peak_bytes = max(peak_bytes, live_bytes)
            live_bytes -= sum(self.sizes[name] for name in last_uses)
        return peak_bytes
