"""The interface through which passes modify a region. It maintains the use index and records lineage."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from passlens.compiler.ir import Literal, Module, NameUniquer, Op, Region, Results, TensorType, Type, create_element_op
from passlens.compiler.ir.lineage import Decline, Lineage, Rewrite
from passlens.compiler.ops import DEFINITIONS, Trait, get_label, has_trait, is_pure

_TERMINATOR = ""
"""The key of the region's terminator in the use index."""


@dataclass
class PassContext:
    """The inputs and the lineage of one run of a pass."""

    module: Module
    namer: NameUniquer
    target: int
    options: dict[str, Any] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)
    fuel: float = math.inf
    """The maximum number of rewrites, so that a fault can be bisected to one rewrite."""


class Rewriter:
    def __init__(
        self, region: Region, context: PassContext, owner: Op | None = None, outer: "Rewriter | None" = None
    ) -> None:
        self.region, self.context, self.owner = region, context, owner
        self._outer = outer
        self._ops = dict(region.by_name)
        self._results = region.results
        self._positions: dict[str, int] = {}
        self._declines: dict[tuple[str, str], Decline] = {}
        self._changed = False
        self._rule, self._anchor = "", Op("", "", Results(()))
        self._result = ""
        self._created: list[str] = []
        self._removed: list[str] = []
        self.touched: list[str] = []
        """The instructions to match again, because they or the uses of their operands changed."""

    # Queries

    def __getitem__(self, name: str) -> Op:
        return self._outer[name] if self._outer and name not in self._ops else self._ops[name]

    def find_op(self, name: str) -> Op | None:
        """Return the current version of instruction `name`, or None if it is not in this region."""
        return self._ops.get(name)

    def get_operands(self, op: Op) -> list[Op]:
        """Return the instructions that define the operands of `op`."""
        return [self[name] for name in op.operands]

    @cached_property
    def _users(self) -> dict[str, dict[str, None]]:
        users: dict[str, dict[str, None]] = {name: {} for name in self._ops}
        for op in self._ops.values():
            for name in op.inputs:
                users.setdefault(name, {})[op.name] = None
        for name in self._results:
            users.setdefault(name, {})[_TERMINATOR] = None
        return users

    def get_users(self, op: Op) -> list[Op]:
        """Return the users of `op` in this region, excluding the terminator."""
        return [self._ops[name] for name in self._users.get(op.name, ()) if name]

    def count_users(self, op: Op) -> int:
        """Return the number of users of `op`, including the terminator, plus one if an outer region defines `op`."""
        return len(self._users.get(op.name, ())) + (op.name not in self._ops)

    # Mutations

    @contextmanager
    def record_rewrite(self, rule: str, anchor: Op) -> Iterator[None]:
        """Record the edits in the `with` block as one rewrite by `rule` at the instruction `anchor`."""
        self.begin_rewrite(rule, anchor)
        yield
        self.end_rewrite()

    def begin_rewrite(self, rule: str, anchor: Op) -> None:
        """Start a rewrite by `rule`. New instructions get the position and location of `anchor`."""
        self._rule, self._anchor = rule, anchor

    def end_rewrite(self) -> bool:
        """Erase the unused instructions that the rewrite created, record it, and return whether it changed anything."""
        if not (self._result or self._removed or self._created):
            return False
        for name in reversed(self._created):
            self._erase_if_dead(name)
        temporary = set(self._created) & set(self._removed)
        created, removed = (tuple(n for n in names if n not in temporary) for names in (self._created, self._removed))
        result, self._result, self._created, self._removed = self._result, "", [], []
        if not (result or created or removed):
            return False
        self.context.lineage.rewrites.append(Rewrite(self._rule, self._anchor.name, result, created, removed))
        self._declines.pop((self._rule, self._anchor.name), None)
        self._changed = True
        return True

    def decline_match(self, reason: str) -> Op | None:
        """Record the `reason` why the current rule rejected a partial match, and return None for the rule to return."""
        self._declines[self._rule, self._anchor.name] = Decline(self._rule, self._anchor.name, reason)
        return None

    def create_op(
        self,
        kind: str,
        /,
        *operands: Op,
        type: Type | None = None,
        regions: Sequence[Region] = (),
        like: Op | None = None,
        **attrs: Any,
    ) -> Op:
        """Insert and return a `kind` instruction. `type` is inferred by default, and `like` supplies the location."""
        op = self._build_op("", kind, operands, type, regions, attrs)
        location = (like and like.location) or op.location
        name = self.context.namer.generate_name(get_label(op))
        return self.insert_op(Op(name, kind, op.type, op.operands, op.attrs, op.regions, (), location))

    def _build_op(
        self, name: str, kind: str, operands: Sequence[Op], type: Type | None, regions: Sequence[Region], attrs: Any
    ) -> Op:
        definition, names = DEFINITIONS[kind], tuple(operand.name for operand in operands)
        parts = names, definition.complete_attrs(attrs), tuple(regions), (), self._anchor.location
        if type is None:
            type = definition.infer(Op(name, kind, operands[0].type, *parts), *(x.type for x in operands))
        return Op(name, kind, type, *parts)

    def insert_op(self, op: Op) -> Op:
        """Insert the already named `op` at the anchor's position, and return it."""
        self._register_op(op)
        self._positions[op.name] = self._get_position(self._anchor.name)
        self._created.append(op.name)
        return op

    def rebuild_op(self, op: Op, *operands: Op, type: Type | None = None, **attrs: Any) -> Op:
        """Move `op` to the anchor's position with new `operands`, `type` or `attrs`, and return the new version.

        Unless `op` is the anchor, the current rewrite must remove all its users.
        """
        attrs = {**op.attrs, **attrs, "spelling": None}
        built = self._build_op(op.name, op.kind, operands or self.get_operands(op), type or op.type, op.regions, attrs)
        layout = op.layout if built.type == op.type else None
        built = replace(built, extra=op.extra, location=op.location, layout=layout)
        if get_label(built) != get_label(op):
            return self.insert_op(replace(built, name=self.context.namer.generate_name(get_label(built))))
        self._positions[op.name] = self._get_position(self._anchor.name)
        self.update_op(built)
        return built

    def update_op(self, op: Op) -> None:
        """Replace the instruction of the same name by `op`, and erase the inputs that become dead."""
        old = self._ops[op.name]
        self._register_op(op)
        self._changed = True
        for name in old.inputs:
            if name not in op.inputs:
                self._users[name].pop(op.name, None)
                self._erase_if_dead(name)

    def create_constant(self, value: ArrayLike, type: TensorType) -> Op:
        """Insert and return the constant `value` of `type`. A splat becomes a broadcast of a scalar."""
        literal = Literal(value, type.dtype)
        if not literal.is_splat or not type.shape:
            return self.create_op("constant", type=type, value=literal)
        scalar = self.create_op("constant", type=type.with_shape(()), value=literal)
        return self.create_op("broadcast", scalar, type=type, dimensions=())

    def create_reshape(self, op: Op, shape: Sequence[int]) -> Op:
        """Return `op` reshaped to `shape`, or `op` itself if it has that shape."""
        return op if op.shape == tuple(shape) else self.create_op("reshape", op, type=op.tensor.with_shape(shape))

    def create_transpose(self, op: Op, order: Sequence[int]) -> Op:
        """Return `op` transposed by the permutation `order`, or `op` itself for the identity."""
        return op if list(order) == sorted(order) else self.create_op("transpose", op, dimensions=tuple(order))

    def create_element(self, op: Op, index: int) -> Op:
        """Return element `index` of the tuple or multi-result instruction `op`."""
        element = create_element_op(
            op, index, "" if isinstance(op.type, Results) else self.context.namer.generate_name("element")
        )
        return self._ops.get(element.name) or self.insert_op(element)

    def replace_op(self, old: Op, new: Op) -> None:
        """Replace all uses of `old` by `new`, and erase the instructions that become dead."""
        if old.name == self._anchor.name:
            self._result = new.name
        if new.name == old.name:
            return
        users = [name for name in self._users[old.name] if name != new.name]
        if old.layout != new.layout and any(has_trait(user, Trait.LAYOUTS) for user in self.get_users(old)):
            new = self.insert_op(
                Op(self.context.namer.generate_name("copy"), "copy", old.type, (new.name,), layout=old.layout)
            )
        for name in users:
            del self._users[old.name][name]
            if name == _TERMINATOR:
                self._results = tuple(new.name if result == old.name else result for result in self._results)
                self._users.setdefault(new.name, {})[_TERMINATOR] = None
            else:
                self._register_op(self._ops[name].substitute_inputs({old.name: new.name}))
        if not self._users[old.name]:
            self.erase_op(old)

    def erase_op(self, op: Op) -> None:
        """Erase the unused instruction `op`, and the pure instructions that become dead."""
        dead, users = [op.name], self._users
        for name in dead:
            for source in dict.fromkeys(self._ops[name].inputs):
                users[source].pop(name, None)
                if self._is_dead(source):
                    dead.append(source)
                elif len(users[source]) == 1:
                    self.touched += users[source]
            del self._ops[name]
        self._removed += dead

    def _is_dead(self, name: str) -> bool:
        op = self._ops.get(name)
        return op is not None and not self._users[name] and op.kind != "parameter" and is_pure(op)

    def _erase_if_dead(self, name: str) -> None:
        if self._is_dead(name):
            self.erase_op(self._ops[name])

    def _register_op(self, op: Op) -> None:
        users = self._users
        self._ops[op.name] = op
        users.setdefault(op.name, {})
        for name in op.inputs:
            users.setdefault(name, {})[op.name] = None
        self.touched.append(op.name)

    @cached_property
    def _original_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.region.by_name)}

    def _get_position(self, name: str) -> int:
        return self._positions[name] if name in self._positions else self._original_positions[name]

    def build_region(self) -> Region:
        """Return the rewritten region in topological order, or the identical object if nothing changed."""
        self.context.lineage.declines += [d for d in self._declines.values() if d.anchor in self._ops]
        if not self._changed:
            return self.region
        pending = {name: op for name, op in self._ops.items() if op.kind != "parameter"}
        ordered = []
        for name in sorted(pending, key=self._get_position):
            stack = [(name, iter(pending[name].inputs))] if name in pending else []
            pending.pop(name, None)
            while stack:
                source = next((source for source in stack[-1][1] if source in pending), None)
                if source is None:
                    ordered.append(self._ops[stack.pop()[0]])
                else:
                    stack.append((source, iter(pending.pop(source).inputs)))
        return replace(self.region, ops=tuple(ordered), results=self._results)
