"""The context and evaluator interface available to evaluation rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from passlens.compiler.ir import Attrs, DType, Module, Op, Region, Shape, Type

type Array = Any
"""A NumPy or CuPy array, in the compute dtype of its element type."""
type Value = Any
"""An array, or a tuple of values."""


class Device(Protocol):
    """An array namespace, with explicit transfers to the host."""

    name: str
    xp: Any

    @property
    def special(self) -> Any:
        """`scipy.special`, or the CuPy equivalent."""

    def to_host(self, array: Array) -> Any:
        """Return `array` as a NumPy array."""

    def get_free_bytes(self) -> int:
        """Return the number of bytes that can still be allocated."""


@dataclass
class Transcript:
    """The side effects of one execution."""

    printed: list[str] = field(default_factory=list)
    printed_arrays: list[Array] = field(default_factory=list)
    """The arrays that the program printed, at full precision."""
    failures: list[str] = field(default_factory=list)
    """One message for each `check` instruction that failed."""


@dataclass
class Memory:
    """The mutable state of one execution."""

    globals: dict[str, Array] = field(default_factory=dict)
    """The buffer of each global variable, by symbol name."""
    typed_views: dict[int, dict[tuple[range, str], Array]] = field(default_factory=dict)
    """For each byte buffer, by `id`, the storage of its views, by byte range and element type."""
    dialect_state: dict[str, Any] = field(default_factory=dict)
    """The memory model of each dialect that has its own, by the dialect's name."""


class EvaluatorProtocol(Protocol):
    """The evaluator's interface to evaluation rules."""

    module: Module
    device: Device
    is_float64: bool
    """Whether floats are computed in float64, as the reference, and not at their declared precision."""
    target: int
    transcript: Transcript
    memory: Memory
    threads: Any
    """Inside a GPU kernel, its `Threads`; otherwise None."""
    process: Any
    """In one of several simulated processes, its `Process`; otherwise None."""

    def fork_process(self, process: Any) -> "EvaluatorProtocol":
        """Return an evaluator for the simulated `process`."""

    def run_region(self, region: Region, args: Sequence[Value], ctx: "EvalContext | None" = None) -> Value:
        """Return the result of `region` on `args`, resolving its captures in the scope of `ctx`."""

    def vectorize_region(self, region: Region, ctx: "EvalContext") -> Callable[..., Value]:
        """Return the scalar function `region` as a function of equally shaped arrays."""

    def round_value(self, value: Value, type: Type) -> Value:
        """Return the computed `value` rounded to `type`; with `is_float64`, floats are not rounded."""

    def count_iteration(self, ctx: "EvalContext") -> None:
        """Count one loop iteration of the instruction in `ctx` against the budget."""


@dataclass(slots=True)
class EvalContext:
    """The instruction being evaluated, with its scope and evaluator."""

    op: Op
    attrs: Attrs
    xp: Any
    evaluator: EvaluatorProtocol
    values: Mapping[str, Value]
    """The values in scope, by name."""
    producers: Mapping[str, Op]

    @property
    def shape(self) -> Shape:
        return self.op.shape

    @property
    def dtype(self) -> DType:
        return self.op.dtype

    @property
    def device(self) -> Device:
        return self.evaluator.device

    @property
    def is_float64(self) -> bool:
        return self.evaluator.is_float64

    def get_operand(self, index: int) -> Op:
        """Return the instruction that produces operand `index`."""
        return self.producers[self.op.operands[index]]

    def get_compute_dtype(self, dtype: DType) -> Any:
        """Return the NumPy dtype in which this evaluation holds elements of `dtype`."""
        return dtype.float64_dtype if self.evaluator.is_float64 else dtype.compute_dtype

    def create_zeros(self, shape: Sequence[int] | int, dtype: DType) -> Array:
        """Return zeros of `shape`, in the compute dtype of `dtype`."""
        return self.xp.zeros(shape, self.get_compute_dtype(dtype))

    def run_region(self, region: int, *args: Value) -> Value:
        """Return the result of the instruction's region with index `region` on `args`."""
        return self.evaluator.run_region(self.op.regions[region], args, self)

    def to_python(self, array: Array) -> Any:
        """Return the small `array` as a Python number or nested list, for control flow and shapes."""
        return self.evaluator.device.to_host(array).tolist()
