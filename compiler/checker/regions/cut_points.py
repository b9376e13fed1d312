"""Matches the expressions of two snapshots, and lists the equalities that the match assumes.

As in combinational equivalence checking, a new expression that has a counterpart is a cut point: its users treat it as
equal to the counterpart, and that equality is checked on its own. For a loop this is induction over its iterations.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from passlens.compiler.ir import Type
from passlens.compiler.ir.types import count_elements, is_shaped, shapes_match
from passlens.compiler.ops import Trait, has_trait

from .expression_graph import (
    MAX_CONSTANT_SIZE,
    Control,
    Expression,
    ExpressionGraph,
    flatten_tree,
    get_index,
)

_MIN_DUPLICATE_SIZE = 1 << 16


class Equality(NamedTuple):
    """A claim that `after` computes what `before` does, and has the same effects."""

    before: tuple[Expression, ...]
    after: tuple[Expression, ...]
    is_cut_point: bool = False
    """Whether the match only guessed it. Any other is needed for the outputs, or for `control`, to be equal."""
    control: Control | None = None
    """The later snapshot's loop or branch that needs it."""
    value_count: int = 1
    """How many of the first expressions of each side are claimed to be equal. Of the others, only effects count."""

    @property
    def roots(self) -> tuple[Expression, Expression] | None:
        """The earlier and the later value, where the claim is about one."""
        return (self.before[0], self.after[0]) if self.value_count == 1 else None


def have_same_meaning(a: Type, b: Type) -> bool:
    """Return whether values of types `a` and `b` can be equal once floats are widened to float64."""
    if a == b or not (is_shaped(a) and is_shaped(b)):
        return a == b
    is_same_kind = a.dtype is b.dtype or (a.dtype.is_inexact and a.dtype.kind == b.dtype.kind)
    return is_same_kind and shapes_match(a.shape, b.shape)


def _is_explicitly_rounded(expression: Expression) -> bool:
    """Return whether `expression` is a `reduce-precision`, or rearranges the elements of one."""
    while len(expression.inputs) == 1 and has_trait(expression.op, Trait.MOVES):
        expression = expression.inputs[0]
    return has_trait(expression.op, Trait.ROUNDS)


class GraphMatch:
    """`equivalents` maps expressions of `after` to those of `before` that are equal if all `equalities` hold."""

    def __init__(
        self,
        before: ExpressionGraph,
        after: ExpressionGraph,
        counterparts: Mapping[str, str],
        refuted: Mapping[Expression | Control, int],
    ) -> None:
        """`refuted` gives, for each failed cut point, the length of the paths from it that get no cut point either."""
        self.before, self.after, self.counterparts, self._refuted = before, after, counterparts, refuted
        self.equivalents: dict[Expression, Expression] = dict(zip(after.parameters, before.parameters))
        self.cut_points: set[Expression] = set()
        self.projected: set[Expression] = set()
        """The results of loops and branches that were matched through their regions."""
        self.controls: dict[Control, Control] = {}
        self.duplicates: dict[Expression, Expression] = {}
        """For an expression of `before` that has merged with another, the expression of `after` that is both."""
        self._results: dict[Control | None, list[Expression]] = {}
        for expression in before.expressions if before.controls else ():
            if expression.control and not expression.is_leaf:
                self._results.setdefault(expression.control, []).append(expression)
        self._structure_hashes: dict[Expression, int] = {}
        self._visited_controls: set[Control] = set()
        self._matched, self._matched_count = set[Expression](), 0
        self._match_expressions()
        self.equalities = self._collect_equalities()
        """In topological order."""

    def get_counterpart_names(self, name: str) -> tuple[str, ...]:
        """Return the likeliest first. MLIR numbers values by position, so there an equal name may be an accident."""
        other = self.counterparts.get(name)
        return (name,) if other is None else (other, name) if self.after.module.dialect == "hlo" else (other,)

    def _find_candidates(self, new: Expression) -> Iterator[Expression]:
        for reference in new.references:
            for name in self.get_counterpart_names(reference.instruction):
                if trees := self.before.values.get(name):
                    iteration = min(reference.iteration, len(trees) - 1)
                    parts = sorted(flatten_tree(trees[iteration]), key=lambda part: part[0] != reference.part)
                    for _, old in parts:
                        if have_same_meaning(new.op.type, old.op.type):
                            yield old
                            break

    def _match_expressions(self) -> None:
        equivalents, by_key, refuted = self.equivalents, self.before.by_key, self._refuted
        distances: dict[Expression, int] = {}
        for new in self.after.expressions:
            if new.control and new.control not in self._visited_controls:
                self._match_control(new.control)
            if new.is_leaf:
                continue
            inputs = tuple(map(equivalents.get, new.inputs))
            if None not in inputs:
                old = by_key.get((new.key, inputs))  # type: ignore[arg-type]
                if old is None and has_trait(new.op, Trait.COMMUTATIVE):
                    old = by_key.get((new.key, inputs[::-1]))  # type: ignore[arg-type]
                if old is not None:
                    equivalents[new] = old
                    continue
            if new.control in self.controls and self._match_result(new):
                continue
            # A constant that is wrong stays wrong when it is broadcast.
            step = new.constant_size == MAX_CONSTANT_SIZE
            distance = max([refuted.get(new, 0), *(distances.get(source, 0) - step for source in new.inputs)])
            if distance:
                distances[new] = distance
            elif is_shaped(new.op.type):
                self._add_cut_point(new)

    def _add_cut_point(self, new: Expression) -> None:
        loop = self.controls.get(new.loop, new.loop) if new.loop else None
        for old in self._find_iterations(new) if self.before.is_unrolled else self._find_candidates(new):
            # A rounding that moved before the cut point would pass as exact there, and as dropped after it.
            if old.loop is loop and (not _is_explicitly_rounded(new) or _is_explicitly_rounded(old)):
                self.equivalents[new] = old
                self.cut_points.add(new)
                return

    def _find_iterations(self, new: Expression) -> list[Expression]:
        """Return the candidates for `new` in an unrolled graph, where an instruction has a value in each iteration.

        Those that nothing equals yet come first, and then those that share more operands with `new`.
        """
        names = (name for x in new.references for name in self.get_counterpart_names(x.instruction))
        trees = (tree for name in dict.fromkeys(names) for tree in self.before.values.get(name, ()))
        found = dict.fromkeys(x for tree in trees for _, x in flatten_tree(tree) if x.op.type == new.op.type)
        inputs = [old for x in new.inputs if (old := self.equivalents.get(x))]
        # A peeled copy may have no lineage, but it has the source position.
        users = (x for old in inputs for x in self._earlier_users.get(old, ()))
        found |= dict.fromkeys(x for x in users if (x.op.location, x.op.type) == (new.op.location, new.op.type))
        self._matched.update(islice(reversed(self.equivalents.values()), len(self.equivalents) - self._matched_count))
        self._matched_count = len(self.equivalents)
        return sorted(found, key=lambda old: (old in self._matched, -len({*inputs} & {*old.inputs}), old.index))

    @cached_property
    def _earlier_users(self) -> Mapping[Expression, Sequence[Expression]]:
        users: dict[Expression, list[Expression]] = {}
        for expression in self.before.expressions:
            for source in expression.inputs if expression.op.location else ():
                users.setdefault(source, []).append(expression)
        return users

    def _claim_duplicates(self, new: Expression) -> Iterator[Equality]:
        """Yield a cut point for each other large value that the instructions of `new` had, as in a rematerialization.

        Without it, every user's region would contain that whole copy of the computation.
        """
        first = self.equivalents.get(new)
        if first is None or new in self._refuted or new.constant_size < MAX_CONSTANT_SIZE:
            return
        for name, part, iteration in new.references:
            trees = self.before.values.get(name, ())
            old = trees[0] if len(trees) == 1 and not (part or iteration) else None
            if not isinstance(old, Expression) or old is first or old in self.duplicates:
                continue
            is_similar = (old.op.kind, old.op.type, old.loop) == (first.op.kind, first.op.type, first.loop)
            if is_similar and not old.control and count_elements(old.op.type) >= _MIN_DUPLICATE_SIZE:
                self.duplicates[old] = new
                yield Equality((old,), (new,), True)

    def _find_control(self, new: Control) -> Control | None:
        names, old_values = self.get_counterpart_names(new.op.name), self.before.controls
        candidates = [old for old in old_values if old.op.name in names]
        if not candidates and len(old_values) == len(self.after.controls):
            candidates = [old_values[self.after.controls.index(new)]]
        old = min(candidates, key=lambda old: old.iteration != new.iteration, default=None)
        if old is None or old.op.kind != new.op.kind or old.op.attrs != new.op.attrs:
            return None
        guards = [(a.op.type, b.op.type) for a, b in zip(old.guards, new.guards)]
        has_same_counts = len(old.guards) == len(new.guards) and len(old.effects) == len(new.effects)
        return old if has_same_counts and all(a == b for a, b in guards) else None

    def _match_control(self, new: Control) -> None:
        self._visited_controls.add(new)
        old = None if new in self._refuted else self._find_control(new)
        if old is None:
            return
        pairs: dict[Expression, Expression] = {}
        for position, state in enumerate(new.states):
            scores = self._score_states(state, position, old.states)
            if not scores:
                return
            pairs[state] = max(scores, key=lambda old: (scores[old], old not in pairs.values()))
        self.controls[new] = old
        self.equivalents |= pairs

    def _hash_structure(self, root: Expression) -> int:
        """Return a hash of how a loop computes `root`, in which only the types of states and invariants count."""
        hashes, pending = self._structure_hashes, [root]
        while pending:
            expression = pending[-1]
            is_inner = expression.loop is not None and not expression.is_leaf
            if is_inner and (missing := [source for source in expression.inputs if source not in hashes]):
                pending += missing
                continue
            inputs = [hashes[source] for source in expression.inputs] if is_inner else []
            if has_trait(expression.op, Trait.COMMUTATIVE):
                inputs.sort()
            hashes[pending.pop()] = hash((expression.key, *inputs) if is_inner else expression.op.type)
        return hashes[root]

    def _score_states(self, new: Expression, position: int, old_values: Sequence[Expression]) -> dict[Expression, int]:
        """Return the evidence that each of `old_values` with a fitting type is the carried state `new`."""
        read_as = set(self._find_candidates(new))
        updated_by = {old for source in new.arguments[1:] for old in self._find_candidates(source)}
        initial = [self.equivalents.get(source) for source in new.arguments[:1]]
        has_same_count = new.control is not None and len(old_values) == len(new.control.states)
        update = [self._hash_structure(source) for source in new.arguments[1:]]
        return {
            old: 8 * (update == [self._hash_structure(source) for source in old.arguments[1:]])
            + 6 * (list(old.arguments[:1]) == initial)
            + 5 * (has_same_count and index == position)
            + 2 * (old in read_as)
            + any(source in updated_by for source in old.arguments[1:])
            for index, old in enumerate(old_values)
            if have_same_meaning(new.op.type, old.op.type) and len(old.arguments) == len(new.arguments)
        }

    def _match_result(self, new: Expression) -> bool:
        """Match a result of a loop or a branch, or the instruction itself, to that of its counterpart."""
        assert new.control is not None
        old_values = self._results.get(self.controls[new.control], [])
        arguments = tuple(map(self.equivalents.get, new.arguments))
        candidates = [old for old in old_values if old.arguments == arguments]
        candidates += [old for old in self._find_candidates(new) if old in old_values and old.arguments]
        if not candidates:
            return False
        if is_shaped(new.op.type):  # a tuple may have other elements now
            self.equivalents[new] = candidates[0]
        self.projected.add(new)
        return True

    def _get_effect_equality(
        self, old_values: Sequence[Expression], new_values: Sequence[Expression], control: Control | None
    ) -> Equality | None:
        remaining, unmatched = list(old_values), []
        for new in new_values:
            if new in self.projected and new.control:
                matches = [old for old in remaining if old.control is self.controls[new.control]]
            else:
                matches = [old for old in remaining if old is self.equivalents.get(new) and new not in self.cut_points]
            if matches:
                remaining.remove(matches[0])
            else:
                unmatched.append(new)
        return Equality(tuple(remaining), tuple(unmatched), False, control, 0) if remaining or unmatched else None

    def _collect_equalities(self) -> list[Equality]:
        """Return the equalities that the outputs and effects depend on."""
        before, after, equivalents = self.before, self.after, self.equivalents
        equalities: list[Equality | None] = []
        pending: list[Expression] = []
        visited: set[Expression | Control] = set()

        def require_values(
            old_values: Sequence[Expression], new_values: Sequence[Expression], control: Control | None
        ) -> None:
            pending.extend(new_values)
            pairs = (pair for pair in zip(old_values, new_values) if equivalents.get(pair[1]) is not pair[0])
            equalities.extend(Equality((old,), (new,), False, control) for old, new in pairs)

        def require_effects(
            old_values: Sequence[Expression], new_values: Sequence[Expression], control: Control | None
        ) -> None:
            pending.extend(new_values)
            equalities.append(self._get_effect_equality(old_values, new_values, control))

        require_values(before.outputs, after.outputs, None)
        # An instruction that cannot be evaluated may print, or have any other effect.
        if not (before.unsupported_reason or after.unsupported_reason):
            require_effects(before.effects, after.effects, None)
            if before.printed and after.printed:
                require_values([before.printed], [after.printed], None)
        while pending:
            new = pending.pop()
            if new in visited:
                continue
            visited.add(new)
            control = new.control
            if control is None or control not in self.controls or not (new.is_leaf or new in self.projected):
                pending += new.inputs
                if new in self.cut_points:
                    equalities.append(Equality((equivalents[new],), (new,), True))
                if len(new.references) > 1 and not (control or new.is_leaf) and is_shaped(new.op.type):
                    equalities.extend(self._claim_duplicates(new))
                continue
            if new in equivalents:
                require_values(equivalents[new].arguments, new.arguments, control)
            else:  # read whole, by a result that has no counterpart
                pending += new.inputs
            if control not in visited:
                visited.add(control)
                require_values(self.controls[control].guards, control.guards, control)
                for old_values, new_values in zip(self.controls[control].effects, control.effects):
                    require_effects(old_values, new_values, control)
        found = dict.fromkeys(equality for equality in equalities if equality)
        return sorted(found, key=lambda equality: max(map(get_index, equality.after), default=len(after.expressions)))
