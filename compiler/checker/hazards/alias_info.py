"""Which results share a buffer with an operand. The rules are those of XLA's `AliasInfo`, by opcode."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from passlens.compiler.ir import Module, Op, Region, TupleType, Type
from passlens.compiler.ir.types import count_elements
from passlens.compiler.ops import Trait, has_trait

from .hazard import get_extra_attribute

type ShapeIndex = tuple[int, ...]
"""The position of an array in a nested tuple."""

_IN_PLACE = frozenset({"dynamic-update-slice", "scatter", "all-reduce-start"})
"""Result `i` overwrites operand `i`."""
_FORWARDING = frozenset({"bitcast", "opt-barrier", "domain", "add-dependency"})
_REORDERING = frozenset(
    {"reverse", "transpose", "slice", "concatenate", "pad", "gather", "dot", "convolution", "reduce", "reduce-window"}
)
"""A result element reads operand elements at other indices."""
_ALIAS = re.compile(r"\{([\d, ]*)\}\s*:\s*\(\s*(\d{1,9})\s*,\s*\{([\d, ]*)\}")


class Alias(NamedTuple):
    """The array at `output_index` is in the buffer of the array at `operand_index` of an operand or a parameter."""

    output_index: ShapeIndex
    operand_number: int
    operand_index: ShapeIndex = ()
    is_through_bitcast: bool = False


def iter_shape_indices(type: Type, prefix: ShapeIndex = ()) -> Iterator[ShapeIndex]:
    """Yield the index of each leaf of `type`, after `prefix`."""
    if isinstance(type, TupleType):
        for index, element in enumerate(type.elements):
            yield from iter_shape_indices(element, (*prefix, index))
    else:
        yield prefix


def _parse_shape_index(text: str) -> ShapeIndex:
    return tuple(map(int, re.findall(r"\d{1,9}", text)))


def parse_aliases(owner: Op | Module, attribute: str) -> list[Alias]:
    """Return the pairs in `attribute` of `owner`, which is `output_to_operand_aliasing` or `input_output_alias`."""
    return [
        Alias(_parse_shape_index(output), int(number), _parse_shape_index(index))
        for output, number, index in _ALIAS.findall(get_extra_attribute(owner, attribute))
    ]


def is_forwarding(op: Op) -> bool:
    """Return whether `op` returns the buffers of its first operand unmodified. The copy of a tuple is shallow."""
    return op.kind in _FORWARDING or (has_trait(op, Trait.IDENTITY) and isinstance(op.type, TupleType))


def _find_definition(ops: Mapping[str, Op], name: str, index: ShapeIndex) -> tuple[Op, ShapeIndex, bool]:
    """Return the instruction and index that define array `index` of `name`, and whether a bitcast lies between."""
    is_through_bitcast = False
    while True:
        op = ops[name]
        if has_trait(op, Trait.PACKS) and index:
            name, index = op.operands[index[0]], index[1:]
        elif has_trait(op, Trait.UNPACKS):
            name, index = op.operands[0], (op.attrs["index"], *index)
        elif has_trait(op, Trait.LAYOUTS):
            name, is_through_bitcast = op.operands[0], True
        else:
            return op, index, is_through_bitcast


def _iter_fusion_aliases(body: Region) -> Iterator[Alias]:
    """Yield an alias for each result of the fused `body` that is an in-place update of a parameter."""
    for output_index in iter_shape_indices(body.type):
        update, index, is_result_cast = _find_definition(body.by_name, body.results[0], output_index)
        if update.kind in _IN_PLACE:
            source, index, is_source_cast = _find_definition(body.by_name, update.operands[sum(index)], ())
            if source in body.params:
                yield Alias(output_index, body.params.index(source), index, is_result_cast or is_source_cast)


def find_in_place_aliases(op: Op) -> list[Alias]:
    """Return the operand arrays that `op` must overwrite, each with the result that replaces it."""
    if op.kind in _IN_PLACE:
        return [Alias(index, sum(index)) for index in iter_shape_indices(op.type)]
    if op.kind == "async-start":
        body = op.regions[0]
        wrapped = body.by_name[body.results[0]]
        numbers = {param.name: number for number, param in enumerate(body.params)}
        return [
            alias._replace(output_index=(1, *alias.output_index), operand_number=numbers[name])
            for alias in find_in_place_aliases(wrapped)
            for name in wrapped.operands[alias.operand_number :][:1]
            if name in numbers
        ]
    if op.kind.startswith("async-"):
        return []
    inferred = _iter_fusion_aliases(op.regions[0]) if has_trait(op, Trait.FUSION) else ()
    aliases = [*inferred, *parse_aliases(op, "output_to_operand_aliasing")]
    return list({alias.output_index: alias for alias in aliases}.values())


def is_reordering_operand(op: Op, operand_number: int, output_index: ShapeIndex) -> bool:
    """Return whether result `output_index` of `op` reads other elements of that operand than the one that it writes."""
    if not has_trait(op, Trait.FUSION):
        return op.kind in _REORDERING and count_elements(op.type) > 1
    body = op.regions[0]
    is_reordered = {body.params[operand_number].name: False}
    for inner in body.ops:
        if paths := [is_reordered[name] for name in inner.operands if name in is_reordered]:
            is_reordered[inner.name] = any(paths) or inner.kind in _REORDERING
    result = _find_definition(body.by_name, body.results[0], output_index)[0]
    return is_reordered.get(result.name, False) and count_elements(result.type) > 1
