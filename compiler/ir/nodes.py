"""The immutable nodes of a snapshot.

An instruction has one value and refers to its operands by name. A name is unique in its module and identifies the
instruction across passes, so replacing one instruction leaves its users intact, and snapshots share unchanged nodes.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Final, Literal

from .dtypes import DType
from .locations import SourceMap
from .types import Shape, TensorType, TupleType, Type, is_static_unquantized, pack_types

type Attrs = Mapping[str, Any]
type Verbatim = tuple[tuple[str, str], ...]
type Layout = str | tuple[Layout, ...] | None
type Dialect = Literal["hlo", "stablehlo", "mhlo"]
NO_ATTRS: Attrs = MappingProxyType({})
CALLING_ATTRS = frozenset({"callee", "callees", "programs", "infeed"})
"""The attributes that name a function, or hold nested lists of such names."""


def _flatten_names(names: Any) -> Iterator[str]:
    return iter([names]) if isinstance(names, str) else (name for part in names for name in _flatten_names(part))


# `Final` instead of `frozen`: a frozen dataclass takes four times as long to build, and parsers build millions.
@dataclass(slots=True, eq=False, repr=False)
class Op:
    """One instruction. Several results are one tuple, read through `get-tuple-element`."""

    name: Final[str]
    kind: Final[str]
    type: Final[Type]
    operands: Final[tuple[str, ...]] = ()
    attrs: Final[Attrs] = field(default_factory=lambda: NO_ATTRS)
    """Every attribute that the operation's definition declares, in that order."""
    regions: Final[tuple["Region", ...]] = ()
    extra: Final[Verbatim] = ()
    """All other attributes, as written."""
    location: Final[str] = ""
    layout: Final[Layout] = None
    """HLO's layout as written between the braces; None is row-major."""

    def __repr__(self) -> str:
        return f"<{self.name} = {self.type} {self.kind}({', '.join(self.operands)})>"

    @property
    def tensor(self) -> TensorType:
        """The type, which the caller knows to be a tensor."""
        assert isinstance(self.type, TensorType), self
        return self.type

    @property
    def shape(self) -> Shape:
        return self.type.shape  # type: ignore[union-attr]

    @property
    def dtype(self) -> DType:
        return self.type.dtype  # type: ignore[union-attr]

    @property
    def inputs(self) -> tuple[str, ...]:
        """The operands, then the outer values that the regions read."""
        if not self.regions:
            return self.operands
        return self.operands + tuple(name for region in self.regions for name in region.captures)

    @property
    def callees(self) -> tuple[str, ...]:
        """The functions that its attributes name."""
        if CALLING_ATTRS.isdisjoint(self.attrs):
            return ()
        return tuple(_flatten_names(value for name, value in self.attrs.items() if name in CALLING_ATTRS))

    @property
    def is_implicit(self) -> bool:
        """Whether this is a `get-tuple-element` that the text writes inline, as `%pair#1`."""
        return "#" in self.name

    def get_signature(self) -> Hashable:
        """Return a key that is equal for instructions that compute the same function of their inputs."""
        digests = tuple(region.digest for region in self.regions) if self.regions else ()
        return self.kind, self.type, tuple(self.attrs.values()), digests, self.extra, self.layout

    def with_regions(self, regions: tuple["Region", ...]) -> "Op":
        """Return a copy of this instruction with `regions`."""
        return Op(
            self.name, self.kind, self.type, self.operands, self.attrs, regions, self.extra, self.location, self.layout
        )

    def substitute_inputs(self, names: Mapping[str, str]) -> "Op":
        """Return a copy whose operands and captures are mapped through `names`."""
        regions = tuple(region.substitute_captures(names) for region in self.regions)
        operands = tuple(names.get(name, name) for name in self.operands)
        return Op(
            self.name, self.kind, self.type, operands, self.attrs, regions, self.extra, self.location, self.layout
        )


def create_element_op(op: Op, index: int, name: str = "") -> Op:
    """Return the `get-tuple-element` for element `index` of `op`; without a `name`, it is implicit."""
    assert isinstance(op.type, TupleType), op
    layout = op.layout[index] if isinstance(op.layout, tuple) else None
    name = name or f"{op.name}#{index}"
    attrs = {"index": index}
    return Op(name, "get-tuple-element", op.type.elements[index], (op.name,), attrs, (), (), op.location, layout)


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """A function's body, an HLO computation or an MLIR region. Instructions come after their inputs."""

    params: tuple[Op, ...]
    ops: tuple[Op, ...]
    results: tuple[str, ...]
    result_types: tuple[Type, ...]
    name: str = ""
    terminator: str = "return"
    """The MLIR terminator's name; `return` denotes that of the HLO dialects and of functions."""

    @property
    def type(self) -> Type:
        return pack_types(self.result_types)

    @cached_property
    def by_name(self) -> Mapping[str, Op]:
        return {op.name: op for op in self.params + self.ops}

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The values that the region reads from enclosing scopes."""
        defined = self.by_name
        read = [name for op in self.ops for name in op.inputs if name not in defined]
        return tuple(dict.fromkeys(read + [name for name in self.results if name not in defined]))

    @cached_property
    def callees(self) -> frozenset[str]:
        """The functions that are called from here or from a nested region."""
        direct = frozenset(name for op in self.ops if not CALLING_ATTRS.isdisjoint(op.attrs) for name in op.callees)
        return direct.union(*(region.callees for op in self.ops for region in op.regions))

    @cached_property
    def is_static_unquantized(self) -> bool:
        """Whether no value defined in the region has a dynamic size or a quantized element type."""
        return all(map(is_static_unquantized, {op.type for op in self.params + self.ops}))

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for regions that differ only in names and locations."""
        number = {name: index for index, name in enumerate((*self.by_name, *self.captures))}
        body = [(op.get_signature(), [number[name] for name in op.inputs]) for op in self.by_name.values()]
        content = repr((body, [number[name] for name in self.results]))
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    def substitute_captures(self, names: Mapping[str, str]) -> "Region":
        """Return this region with its captures mapped through `names`."""
        renamed = {name: names[name] for name in self.captures if name in names}
        if not renamed:
            return self
        ops = tuple(op if renamed.keys().isdisjoint(op.inputs) else op.substitute_inputs(renamed) for op in self.ops)
        return replace(self, ops=ops, results=tuple(renamed.get(name, name) for name in self.results))


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A function. The attributes of an argument are in its parameter's `extra`."""

    name: str
    body: Region
    visibility: str = ""
    is_external: bool = False
    extra: Verbatim = ()
    result_extra: tuple[Verbatim, ...] = ()

    @property
    def is_public(self) -> bool:
        return self.visibility != "private" and not self.is_external


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    name: str
    dialect: Dialect
    functions: Mapping[str, Function]
    entry: str | None
    extra: Verbatim = ()
    sources: SourceMap = field(default_factory=SourceMap)
    declarations: tuple[Op, ...] = ()
    """MLIR's module-level operations other than functions."""
    resources: str = ""
    """MLIR's `{-# ... #-}` section, which unknown attributes may point into."""

    @property
    def entries(self) -> list[Function]:
        """The functions that executing the module runs: the entry or, if there is none, every public function."""
        if self.entry is not None:
            return [self.functions[self.entry]]
        return [function for function in self.functions.values() if function.is_public]

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """Every region, once, though several instructions may share it."""
        worklist = [function.body for function in self.functions.values()]
        seen = set(worklist)
        for region in worklist:
            for op in region.ops:
                for nested in op.regions:
                    if nested not in seen:
                        seen.add(nested)
                        worklist.append(nested)
        return tuple(worklist)

    @cached_property
    def is_static_unquantized(self) -> bool:
        return all(region.is_static_unquantized for region in self.regions)

    def iter_ops(self) -> Iterator[Op]:
        """Yield each parameter and instruction of every region once."""
        for region in self.regions:
            yield from region.params
            yield from region.ops

    @property
    def instruction_count(self) -> int:
        return sum(len(region.params) + len(region.ops) for region in self.regions)

    def find_called_functions(self, op: Op) -> list[Function]:
        """Return the functions that `op` or its regions call, transitively."""
        return self.find_reachable_functions(frozenset(op.callees).union(*(region.callees for region in op.regions)))

    def find_reachable_functions(self, names: frozenset[str]) -> list[Function]:
        """Return the functions in `names` and their transitive callees."""
        worklist = sorted(names)
        seen = set(names)
        for name in worklist:
            called = self.functions[name].body.callees - seen
            seen |= called
            worklist += sorted(called)
        return [self.functions[name] for name in worklist]
