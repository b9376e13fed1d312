"""The `Dialect` object, which holds a dialect's definitions, and the registry that includes every dialect."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from passlens.compiler.ir import Function, Module, Op, Type

from .definition import Attr, Branch, Evaluation, Loop, OpDef, OperandIndices, Unspecified


class Table[T](dict[str, T]):
    """A dictionary whose `add` and `register` reject a duplicate key. `description` names a key in that error."""

    def __init__(self, description: str) -> None:
        self.description = description

    def add_entry(self, value: T, *keys: str) -> None:
        """Store `value` under each of `keys`, or raise ValueError if one is present."""
        for key in keys:
            if key in self:
                raise ValueError(f"the {self.description} '{key}' is registered twice")
            self[key] = value

    def register_handler(self, *keys: str) -> Callable[[Evaluation], Evaluation]:
        """Return a decorator that adds its function under each of `keys`."""

        def add_function(function: Any) -> Any:
            self.add_entry(function, *keys)
            return function

        return add_function


class ExternalFunction(NamedTuple):
    """A runtime function that a module may declare without a body. It writes none of its arguments."""

    evaluate: Callable[..., Any]
    prints: bool = False


class Dialect:
    """A set of definitions, which starts as the union of `parts`. Creating one changes no other object."""

    def __init__(self, *parts: "Dialect") -> None:
        self.definitions = Table[OpDef]("operation")
        """By kind: the HLO opcode or, where HLO has none, the MLIR name."""
        self.mlir_definitions = Table[OpDef]("MLIR operation name")
        self.custom_calls = Table[Callable[..., Any]]("custom call target")
        """The evaluation rule of each target."""
        self.custom_call_indexing = Table[Callable[..., Any]]("indexing rule of the custom call target")
        self.external_functions = Table[ExternalFunction]("external function")
        self.type_parsers = Table[Callable[[str], Type]]("MLIR type")
        """By the text before `<`; each is given the whole text. `str` prints the type."""
        self.tensor_encodings = Table[bool]("tensor encoding")
        """The dialect prefixes, such as `#ttg`, of the encodings that do not affect a tensor's values."""
        self.entry_adapters = Table[Callable[[Sequence[Any] | None, bool], Callable[[Module], Module]]](
            "entry adapter of"
        )
        """By the operation of an entry or a declaration, such as `tt.func`. Each takes the last two arguments of
        `create_entry_adapter`, and creates a function that turns snapshots into modules of tensors."""
        self.entry_inputs = Table[Callable[[Function], list[tuple[str, Type]]]]("inputs of")
        """By function operation, the names and types of the arrays that users give, if not its parameters'."""
        self.terminators = Table[str]("terminator")
        """By MLIR name, the `Region.terminator` that it is stored as."""
        self.parsers = Table[Callable[[Any, Any], None]]("parser of")
        """By kind, for a custom form that `OpDef.syntax` cannot express. Each takes the parser and operation state."""
        self.printers = Table[Callable[[Any, Op], str | None]]("printer of")
        """By kind. Each returns the text after the operation's name, or None for the generic form."""
        self.generic_adapters = Table[Callable[[Any, Any], None]]("generic-form adapter of")
        """By kind, where the generic form's attributes and operands differ from the IR's."""
        self.verbatim_kinds = Table[bool]("verbatim operation")
        """The kinds that are printed as they were read, since their syntax differs between LLVM versions."""
        self.result_hints = Table[Callable[[Op], str]]("result name of")
        self.parameter_hints = Table[str]("parameter name of")
        """By kind, what mlir-opt calls a result and the regions' parameters, where it does not number them."""
        self.include_dialects(*parts)

    def include_dialects(self, *parts: "Dialect") -> None:
        """Add every entry of `parts`, or raise ValueError for a duplicate."""
        for part in parts:
            for name, table in vars(part).items():
                for key, value in table.items():
                    vars(self)[name].add_entry(value, key)

    def create_entry_adapter(
        self, module: Module, inputs: Sequence[Any] | None, is_traced: bool = True
    ) -> Callable[[Module], Module] | None:
        """Return a new adapter for `module` and the snapshots after it, or None if it needs none.

        `inputs` are the user's arrays, if any. With `is_traced`, the adapter may add executions that expose faults.
        """
        kinds = [getattr(entry, "op_name", "") for entry in module.entries] + [op.kind for op in module.declarations]
        return next(
            (self.entry_adapters[kind](inputs, is_traced) for kind in kinds if kind in self.entry_adapters), None
        )

    def add_terminators(self, *names: str) -> None:
        """Register each of `names` as a terminator that is stored under its own name."""
        for name in names:
            self.terminators.add_entry(name, name)

    def register_verbatim_parser(self, *kinds: str) -> Callable[[Evaluation], Evaluation]:
        """Return a decorator that registers the parser of `kinds`, which are printed as they were read."""
        self.verbatim_kinds.add_entry(True, *kinds)
        return self.parsers.register_handler(*kinds)

    def define_op(
        self,
        kind: str,
        mlir: str = "",
        *,
        attrs: Sequence[Attr] = (),
        syntax: str | None = None,
        traits: int = 0,
        regions: tuple[str, ...] = (),
        label: str | Callable[[Op], str] = "",
        writes: OperandIndices | None = None,
        loop: Loop | None = None,
        branch: Branch | None = None,
        unspecified: Unspecified | None = None,
        count_flops: Callable[..., int] | None = None,
    ) -> Callable[[Callable[..., Type]], OpDef]:
        """Return a decorator that makes an `OpDef` of a type inference rule. A `stablehlo` name is also in `mhlo`."""
        mlir = mlir or (kind if "." in kind else "stablehlo." + kind.replace("-", "_"))

        def register_op(infer: Callable[..., Type]) -> OpDef:
            definition = OpDef(
                kind, mlir, infer, attrs, syntax, traits, regions, label, writes, loop, branch, unspecified, count_flops
            )
            self.definitions.add_entry(definition, kind)
            self.mlir_definitions.add_entry(definition, *{mlir, mlir.replace("stablehlo.", "mhlo.")})
            return definition

        return register_op

    def add_op(self, kind: str, infer: Callable[..., Type], evaluate: Callable[..., Any], **options: Any) -> None:
        """Define the operation `kind` from the existing rules `infer` and `evaluate`; `options` go to `define_op`."""
        self.define_op(kind, **options)(infer).define_eval(evaluate)


REGISTRY = Dialect()
"""Includes every dialect, once `register_dialects` has run."""
DEFINITIONS = REGISTRY.definitions
MLIR_DEFINITIONS = REGISTRY.mlir_definitions
