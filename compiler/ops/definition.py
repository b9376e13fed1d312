"""`OpDef`: an operation's names, attributes, traits, interfaces, type inference and evaluation."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from passlens.compiler.errors import InvalidIR
from passlens.compiler.ir import Attrs, Op, Type
from passlens.compiler.ir.nodes import NO_ATTRS

Encoding = Literal[
    "int", "i32", "ints", "pairs", "groups", "bool", "flag", "bools", "float", "f32", "string", "symbol", "symbols",
    "enum", "enums", "literal", "labels", "raw",
]  # fmt: skip
REQUIRED: Any = object()


class Attr(NamedTuple):
    """An attribute. `hlo` and `mlir` are its names in each format: empty for `name`, and None if it has none there.

    Attributes are flat. If a format nests one, its name there is a path: `window.size` in HLO, and in MLIR
    `dimension_numbers/gather/offset_dims` for a field of `dimension_numbers = #stablehlo.gather<...>`. A name
    that ends in `{}` or `""` has its value in braces or quotes.
    """

    name: str
    encoding: Encoding
    default: Any = REQUIRED
    hlo: str | None = ""
    mlir: str | None = ""
    enum: str = ""
    """MLIR's name for the enumeration."""
    choices: tuple[str, ...] = ()
    is_always_written: bool = False
    """Whether it is printed even at its default, because other parsers require it."""
    hlo_prefix: str = ""
    """If not empty, HLO writes the enumerators in lower case with this prefix."""
    dialect: str = ""
    """The MLIR dialect that defines the enumeration or group, if it is not the module's."""


class Trait:
    """Bits that tell drivers how to treat an operation. Plain integers, since `enum.Flag` is slow to test."""

    ELEMENTWISE = 1
    EXACT = 2
    """Its result needs no rounding."""
    MOVES = 4 | EXACT
    """It only moves, repeats or drops its operands' elements."""
    COMMUTATIVE = 8
    EFFECTS = 16
    """It has side effects, so it cannot be removed or reordered."""
    ANY_TYPES = 32
    """Its operands and result need not be tensors."""
    DYNAMIC = 64
    """Its type inference handles dynamic sizes."""
    COMBINERS = 128
    """Its regions are functions of scalars."""
    LAYOUTS = 256
    """Its meaning depends on its operands' layouts."""
    INLINE = 512
    """It is equivalent to its only region, or its callee, applied to its operands."""
    LIBRARY = 1024
    """It is a call into cuBLAS or cuDNN."""
    COSTLY = 2048
    """It is elementwise, but too expensive to duplicate."""
    CONSTANT = 1 << 12
    """Its result is its `value` attribute."""
    FUSION = 1 << 13 | INLINE
    """Its region is compiled to one kernel."""
    LAUNCH = 1 << 14
    """It launches a GPU kernel. Its first six operands are the grid and block sizes."""
    CONTROL_FLOW = 1 << 15
    """It decides which of its regions run, and how often."""
    COLLECTIVE = 1 << 16
    """Its value depends on which process runs it, or on other processes."""
    ALIASES = 1 << 17
    """Its result is its tensor operands under another type, and occupies no memory."""
    VIEW = 1 << 18
    """Its result is a buffer that shares the memory of its first operand."""
    ALLOCATES = 1 << 19
    """Its result is a new, uninitialized buffer."""
    PRINTS = 1 << 20
    """It appends to the program's standard output."""
    SELECTS = 1 << 21 | MOVES
    """It reads no more elements than its result has."""
    NO_KERNEL = 1 << 22
    """It needs no work on a device, though it is not an alias or a constant."""
    CORRECTLY_ROUNDED = 1 << 28
    """Every back end gives its exact result wherever that is representable."""
    ADDS = 1 << 29 | CORRECTLY_ROUNDED
    """It is a sum or a difference, which a back end may contract with a product into an FMA."""
    MULTIPLIES = 1 << 30 | CORRECTLY_ROUNDED
    """It is an elementwise product."""
    PACKS = 1 << 40
    """Its result is the tuple of its operands."""
    UNPACKS = 1 << 41
    """Its result is the element of its tuple operand that its `index` attribute names."""
    IDENTITY = 1 << 42
    """Its results are its operands, unchanged."""
    RANDOM = 1 << 43
    """Each execution draws other numbers, from a generator whose state is not an operand."""
    HOST_TRANSFER = 1 << 44
    """It moves data to or from the host, unless its `is_host_transfer` attribute is false."""
    COMPARES = 1 << 45
    """It compares its two operands elementwise."""
    CLASSIFIES = 1 << 46
    """It tests whether each element is finite, infinite or NaN."""
    ROUNDS = 1 << 47
    """It rounds to the format in its attributes, and no pass may drop that rounding."""
    FORWARDS = 1 << 52
    """Its rule passes its operands to its regions and results, and reads only scalars, with `to_python`."""
    COMPLETES = 1 << 57
    """Its result is element 1 of its operand, the tuple (operands, result, contexts...) of an asynchronous start."""
    USES_POINTERS = 1 << 70
    """It may create or dereference a pointer, so its function's memory cannot be tracked buffer by buffer."""
    DEVICE_AXIS = 1 << 56
    """It converts between a global array and the devices' arrays. Its rule takes those of all devices at once."""


class Loop(NamedTuple):
    """The interface of a sequential loop. Its carried state is its last operands, which the body returns updated.

    With a `condition`, that region takes the state and returns first whether to continue. The body then takes the
    condition's remaining results if `forwards_results`, or else the state. Without one, the body takes an induction
    variable and the state.
    """

    body: int = 0
    """The index of a region, as is `condition`."""
    condition: int | None = None
    forwards_results: bool = False
    has_bound_operands: bool = False
    """Whether the first three operands are the induction variable's lower bound, upper bound and step."""


class Branch(NamedTuple):
    """The interface of an operation that runs the one region that its first operand selects."""

    select_region: Callable[[Op, Any], int]
    """Given the instruction and the first operand as a Python number, returns the region's index."""

    def get_arguments[T](self, operands: Sequence[T], region_index: int) -> Sequence[T]:
        """Return those of `operands` that region `region_index` takes: one in HLO, and none in MLIR."""
        return operands[region_index + 1 : region_index + 2]


class Unspecified(NamedTuple):
    """The interface of an operation whose specification allows several results for some operands."""

    evaluate_alternative: Callable[[Any, Op, Sequence[Any], Callable[[Sequence[Any]], Any]], Any]
    """Given the array namespace, the instruction, its operands and its usual evaluation, returns another result."""
    is_backend_only: bool = False
    """Whether only a library or a device may choose another result, and a pass may not."""
    get_unordered_axis: Callable[[Op], int | None] = lambda op: None
    """Returns the axis, if any, along which all operands may be permuted alike."""
    is_arbitrary: bool = False
    """Whether any value is valid for the elements that `evaluate_alternative` changes."""


type OperandIndices = Sequence[int] | Callable[[Op], Sequence[int]]


Evaluation = TypeVar("Evaluation", bound=Callable[..., Any])


@dataclass(eq=False)
class OpDef:
    kind: str
    mlir: str
    infer: Callable[..., Type]
    """Given the instruction and its operands' types, checks the constraints and returns the result's type."""
    attrs: Sequence[Attr] = ()
    syntax: str | None = None
    """MLIR's custom form; see `asm.mlir.formats.assembly_format`."""
    traits: int = 0
    regions: tuple[str, ...] = ()
    """HLO's names for the regions. One that ends in `*` is a list of them."""
    label: str | Callable[[Op], str] = ""
    """The stem of friendly names, if it differs from the kind."""
    writes: OperandIndices | None = None
    """The buffer operands that it writes. With None, it may write any."""
    loop: Loop | None = None
    branch: Branch | None = None
    unspecified: Unspecified | None = None
    count_flops: Callable[..., int] | None = None
    """Given the instruction and its operands' types, returns its flops or, with a region, how often that runs."""
    to_synchronous: Callable[[Op], Op] | None = None
    """Given an asynchronous start, returns the instruction whose result it delivers."""
    split_operands: Callable[[Op], Sequence[Op]] | None = None
    """Returns an instruction for each element of the result tuple if each reads only its own operand, or else none."""
    evaluate: Callable[..., Any] | None = None
    indexing_maps: Callable[[Op, Sequence[Op]], Any] | None = None
    """An `IndexingRule`. An `ELEMENTWISE` operation needs none."""
    evaluate_elements: Callable[[Any], Any] | None = None
    """Given an `ElementContext`, returns the requested elements, or None to leave them to `indexing_maps`."""
    arity: range = field(init=False)

    def __post_init__(self) -> None:
        code = self.infer.__code__
        arity_limit = 1 << 30 if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        self.arity = range(code.co_argcount - 1 - len(self.infer.__defaults__ or ()), arity_limit)

    def has_trait(self, trait: int) -> bool:
        """Return whether the operation has every bit of `trait`."""
        return self.traits & trait == trait

    def define_eval(self, rule: Evaluation) -> Evaluation:
        """Register and return the evaluation `rule`, which takes an `EvalContext` and the operands' values."""
        if self.evaluate is not None:
            raise ValueError(f"the operation '{self.kind}' already has an evaluation rule")
        self.evaluate = rule
        return rule

    def define_indexing(self, rule: Evaluation) -> Evaluation:
        """Register and return `rule` as `indexing_maps`."""
        self.indexing_maps = rule
        return rule

    def define_elements(self, rule: Evaluation) -> Evaluation:
        """Register and return `rule` as `evaluate_elements`."""
        self.evaluate_elements = rule
        return rule

    def complete_attrs(self, values: Attrs) -> Attrs:
        """Return the declared attributes in order, from `values` or defaults; raise InvalidIR if one is invalid."""
        attrs = {attr.name: values.get(attr.name, attr.default) for attr in self.attrs}
        for attr in self.attrs:
            value = attrs[attr.name]
            if value is REQUIRED:
                raise InvalidIR(f"{self.kind} needs the attribute '{attr.name}'")
            if attr.choices and value is not attr.default:
                for choice in value if isinstance(value, tuple) else (value,):
                    if choice not in attr.choices:
                        raise InvalidIR(f"'{attr.name}' is {choice}, not one of {', '.join(attr.choices)}")
        return attrs or NO_ATTRS


HLO_ONLY = "hlo."
"""The prefix of the `mlir` name of an operation that has no MLIR equivalent."""
