"""Converts multi-block regions to and from the one operation that represents them; see `dialects.mlir.loops.cf`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects.mlir.loops.cf import BLOCKS, get_source_blocks
from passlens.compiler.ir import Op, Region, Type, create_element_op
from passlens.compiler.ir.types import pack_types

LABEL = re.compile(r"\^[\w.$\-]+")
_TOKEN = re.compile(
    rf"{STRING}|//[^\n]*|[{{}}]|(?:\n|(?<=\{{))[ \t]*({LABEL.pattern})(?=(?:\((?:[^^{{]|(?<=<)\{{)*?\))?\s*:)"
    rf"|({LABEL.pattern})"
)


class BlockTable:
    """The start offset and successor labels of each block in a region, scanned before the blocks are parsed."""

    def __init__(self, text: str, start: int) -> None:
        self.starts, self.end = [start], len(text)
        self.indices: dict[str, int] = {}
        self._successor_labels: list[list[str]] = [[]]
        depth, is_first = 0, True
        for match in _TOKEN.finditer(text, start):
            depth += (match[0] == "{") - (match[0] == "}")
            if depth < 0:
                self.end = match.start()
                break
            if not depth and match[1]:
                if not is_first or re.sub(r"//.*", "", text[start : match.start()]).strip():
                    self.starts.append(match.start(1))
                    self._successor_labels.append([])
                self.indices[match[1]], is_first = len(self.starts) - 1, False
            elif not depth and match[2]:
                self._successor_labels[-1].append(match[2])

    def sort_by_dominance(self) -> list[int]:
        """Return the block indices with each block after its dominators, so that definitions are parsed before uses."""
        order, seen = [0], {0}
        for block in order:
            unvisited = [
                index for name in self._successor_labels[block] if (index := self.indices.get(name, 0)) not in seen
            ]
            order += dict.fromkeys(unvisited)
            seen.update(unvisited)
        return order + [index for index in range(len(self.starts)) if index not in seen]


def join_blocks(blocks: Sequence[Region], types: Mapping[str, Type], name: str) -> Region:
    """Return a single-block region in which one operation `name` holds `blocks`. `types` has each value's type."""
    entry = blocks[0]
    branch = max((i for i, op in enumerate(entry.ops) if not op.is_implicit), default=0)
    prefix_length = len(entry.ops) if entry.terminator else branch
    blocks = [replace(entry, params=(), ops=entry.ops[prefix_length:]), *blocks[1:]]
    defining_blocks = {value: index for index, block in enumerate(blocks) for value in block.by_name}
    results = [list(block.results if block.terminator or not block.ops else block.ops[-1].operands) for block in blocks]
    export_slots: dict[str, tuple[int, int]] = {}
    for value in (
        value for block in blocks for value in block.captures if value in defining_blocks and value not in export_slots
    ):
        export_slots[value] = defining_blocks[value], len(results[defining_blocks[value]])
        results[defining_blocks[value]].append(value)
    regions, imports = [], []
    for index, (block, values) in enumerate(zip(blocks, results)):
        block = replace(block, results=tuple(values), result_types=tuple(types[value] for value in values))
        # The `#` suffix makes graphs draw these parameters as the values that they import.
        names = {value: f"{value}#bb{index}" for value in block.captures if value in defining_blocks}
        params = tuple(Op(param_name, "parameter", types[value]) for value, param_name in names.items())
        regions.append(replace(block.substitute_captures(names), params=block.params + params))
        imports.append(tuple(export_slots[value] for value in names))
    last = next((block for block in blocks if block.terminator), Region((), (), (), (), terminator=""))
    op = Op(name, BLOCKS, pack_types(last.result_types), (), {"imports": tuple(imports)}, tuple(regions))
    elements = [] if len(last.results) == 1 else [create_element_op(op, index) for index in range(len(last.results))]
    result_names = (name,) if len(last.results) == 1 else tuple(element.name for element in elements)
    return Region(
        entry.params, (*entry.ops[:prefix_length], op, *elements), result_names, last.result_types, "", last.terminator
    )


def split_blocks(region: Region) -> list[Region]:
    """Return the blocks of `region` as they are printed. This is the inverse of `join_blocks`."""
    op_index = next((index for index, op in enumerate(region.ops) if op.kind == BLOCKS), None)
    if op_index is None:
        return [region]
    blocks = get_source_blocks(region.ops[op_index])
    return [replace(blocks[0], params=region.params, ops=region.ops[:op_index] + blocks[0].ops), *blocks[1:]]
