"""Parses and prints modules. The syntax, HLO or MLIR, is detected from the content."""

import re
from dataclasses import replace

from passlens.compiler.errors import InputError
from passlens.compiler.ir import Module, NameUniquer, Op, Region
from passlens.compiler.limits import INSTRUCTIONS, NESTING
from passlens.compiler.ops import Trait, get_label, has_trait

from .hlo.module_parser import HloParser
from .hlo.printer import format_hlo
from .mlir.module_parser import parse_mlir
from .mlir.printer import format_mlir
from .registry import register_dialects
from .scanner import Scanner, count_instructions
from .source_decoding import extract_embedded_modules

__all__ = ["format_module", "parse_module"]

register_dialects()

_MLIR_START = re.compile(r'module\b(?!\s*\(|\s*\{\s*(?:ROOT )?%?[\w.\-]+ = \(*\w+\[)|func[ .]|builtin\.|[#!"]')


def parse_module(text: str, file: str = "<text>") -> Module:
    """Parse and verify the module in `text`, or raise an InputError with the source position in `file`."""
    text = extract_embedded_modules(text)
    scanner = Scanner(text, file)
    if scanner.at_end:
        raise InputError(f"{file} holds no module")
    try:
        if scanner.accept_pattern(_MLIR_START):
            INSTRUCTIONS.check_amount(count_instructions(text), file)
            return parse_mlir(text, file)
        return _name_library_calls(HloParser().parse_module(text, file))
    except RecursionError:
        raise scanner.create_error(NESTING.format_limit_error("the module"), 0) from None


def format_module(module: Module, keep_names: bool = False) -> str:
    """Return `module` as text. MLIR values are numbered as in mlir-opt, unless `keep_names` is set."""
    return format_hlo(module) if module.dialect == "hlo" else format_mlir(module, keep_names)


def _name_library_calls(module: Module) -> Module:
    """Give the library calls in `module` friendly names: `custom-call.42` becomes `cublas-gemm.1`."""
    unnamed = [op for op in module.iter_ops() if op.name.startswith("custom") and has_trait(op, Trait.LIBRARY)]
    if not unnamed:
        return module
    namer = NameUniquer(op.name for op in module.iter_ops())
    names = {op.name: namer.generate_name(get_label(op)) for op in unnamed}
    cache: dict[Region, Region] = {}

    def rename_value(name: str) -> str:
        base, separator, suffix = name.partition("#")
        return names.get(base, base) + separator + suffix

    def rename_op(op: Op) -> Op:
        regions = tuple(map(rename_region, op.regions))
        return replace(op, name=rename_value(op.name), operands=tuple(map(rename_value, op.operands)), regions=regions)

    def rename_region(region: Region) -> Region:
        if region not in cache:
            ops = tuple(map(rename_op, region.ops))
            cache[region] = replace(region, ops=ops, results=tuple(map(rename_value, region.results)))
        return cache[region]

    functions = {name: replace(f, body=rename_region(f.body)) for name, f in module.functions.items()}
    return replace(module, functions=functions)
