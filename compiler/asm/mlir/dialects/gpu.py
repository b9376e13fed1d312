"""Assembly formats of `gpu`."""

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

from passlens.compiler.asm.mlir.formats.assembly_format import format_trailer, parse_by_template, parse_trailer
from passlens.compiler.asm.mlir.formats.operation_state import OperationState
from passlens.compiler.asm.mlir.formats.value_parser import Param
from passlens.compiler.asm.mlir.literals import quote_string, unquote_string
from passlens.compiler.asm.mlir.op_parser import Parser
from passlens.compiler.asm.mlir.printer import Printer
from passlens.compiler.asm.scanner import STRING
from passlens.compiler.dialects import GPU
from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT, KernelParams
from passlens.compiler.dialects.mlir.view_shapes import INDEX_TYPE
from passlens.compiler.ir import Op, Region, ScalarType
from passlens.compiler.ir.dtypes import PRED
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ops import Dialect

from .common import INTEGER, WORD, drop_segments, format_colon, format_operand_type, parse_colon, parse_operand_type
from .stablehlo import format_assignments, parse_assignments

dialect = Dialect()
dialect.add_terminators("gpu.yield", "gpu.terminator", "gpu.return", "lmhlo.terminator")

_STRING = re.compile(STRING)
_COORDINATES = [kind for kind in GPU.definitions if re.fullmatch(r"gpu\.\w+_(id|dim)", kind)]
_KERNELS: WeakKeyDictionary[Parser, dict[str, Region]] = WeakKeyDictionary()

dialect.result_hints.add_entry(
    lambda op: f"{op.kind[4:]}_{op.attrs['dimension']}", *(kind for kind in _COORDINATES if kind != "gpu.lane_id")
)


@dialect.parsers.register_handler(*_COORDINATES)
def _parse_coordinate(parser: Parser, state: OperationState) -> None:
    parse_by_template(parser, state)
    state.results = [INDEX_TYPE]


def _isolate_kernel(parser: Parser, state: OperationState) -> None:
    """Turn the values that the kernel body captures into operands, and deduplicate identical bodies."""
    (region,) = state.regions
    params = [
        Op(parser.namer.generate_name(get_stem(name).replace("#", "-")), "parameter", parser.types[name])
        for name in region.captures
    ]
    state.operands += region.captures
    state.operand_types = None
    isolated = region.substitute_captures({name: param.name for name, param in zip(region.captures, params)})
    isolated = replace(isolated, params=(*region.params, *params))
    state.regions = [_KERNELS.setdefault(parser, {}).setdefault(isolated.digest, isolated)]


def _parse_sizes(parser: Parser, state: OperationState, keyword: str) -> tuple[list[Param], list[Param]]:
    start = parser.pos
    parser.expect_tokens(keyword, "(")
    ids = parser.parse_list(parser.parse_value_name, ")")
    parser.expect_tokens("in")
    sizes = parse_assignments(parser)
    if len(ids) != 3 or len(sizes) != 3:
        raise parser.create_error(f"{keyword} needs 3 indices and 3 sizes, not {len(ids)} and {len(sizes)}", start)
    state.operands += [value for _, value in sizes]
    params = [parser.declare_param(name, INDEX_TYPE) for name in (*ids, *(name for name, _ in sizes))]
    return params[:3], params[3:]


@dialect.parsers.register_handler("gpu.launch")
def _parse_launch(parser: Parser, state: OperationState) -> None:
    (block_id, grid), (thread_id, block) = (_parse_sizes(parser, state, keyword) for keyword in ("blocks", "threads"))
    params = [*block_id, *thread_id, *grid, *block]
    for keyword, name in (("workgroup", "shared"), ("private", "private")):
        if parser.accept_token(keyword):
            parser.expect_tokens("(")
            memory = parser.parse_list(parser.parse_param, ")")
            params, state.attrs[name] = params + memory, len(memory)
    state.regions = [parser.parse_region(params)]
    parser.parse_attr_dict(state)
    _isolate_kernel(parser, state)


def _adapt_generic_launch(parser: Parser, state: OperationState) -> None:
    drop_segments(parser, state)
    count = INTEGER.match(state.raw.pop("workgroup_attributions", "0"))
    if len(state.operands) != LAUNCH_SIZE_COUNT or len(state.regions) != 1 or count is None:
        raise parser.create_error(
            f"gpu.launch takes 6 operands and 1 region, not {len(state.operands)} and {len(state.regions)}; "
            "async tokens and clusters are not supported",
            parser.end - 1,
        )
    state.attrs = {"shared": int(count[0]), "private": len(state.regions[0].params) - 12 - int(count[0])}
    _isolate_kernel(parser, state)


dialect.generic_adapters.add_entry(_adapt_generic_launch, "gpu.launch")


@dialect.printers.register_handler("gpu.launch")
def _format_launch(printer: Printer, op: Op) -> str:
    params, region = KernelParams.from_launch(op), op.regions[0]
    body_region = replace(region, params=region.params[: len(region.params) - len(params.arguments)])
    arguments = {a.name: b for a, b in zip(params.arguments, op.operands[LAUNCH_SIZE_COUNT:])}
    body = printer.format_region(body_region.substitute_captures(arguments), op)
    text = ""
    for keyword, ids, sizes, values in (
        ("blocks", params.block_id, params.grid_size, op.operands[:3]),
        ("threads", params.thread_id, params.block_size, op.operands[3:LAUNCH_SIZE_COUNT]),
    ):
        assignments = format_assignments(printer, (*sizes,), values)
        text += f" {keyword}({printer.format_values(x.name for x in ids)}) in ({assignments})"
    for keyword, memory in (("workgroup", params.shared), ("private", params.private)):
        attributions = ", ".join(f"{printer.format_value(x.name)} : {printer.format_type(x.type)}" for x in memory)
        text += f" {keyword}({attributions})" if memory else ""
    return f"{text} {body}{printer.format_attr_dict(op)}"


@dialect.parsers.register_handler("gpu.all_reduce")
def _parse_all_reduce(parser: Parser, state: OperationState) -> None:
    if kind := parser.accept_pattern(WORD):
        state.attrs["op"] = kind[0]
    state.operands = [parser.parse_operand()]
    state.attrs["uniform"] = parser.accept_token("uniform")
    state.regions = [parser.parse_region()]
    parse_trailer(parser, state)


@dialect.printers.register_handler("gpu.all_reduce")
def _format_all_reduce(printer: Printer, op: Op) -> str:
    words = [op.attrs["op"], printer.format_values(op.operands), "uniform" * op.attrs["uniform"]]
    body = "{}" if op.attrs["op"] else printer.format_region(op.regions[0], op, with_label=True)
    return f" {' '.join(filter(None, words))} {body}{format_trailer(printer, op, elided=frozenset(op.attrs))}"


@dialect.parsers.register_handler("gpu.shuffle")
def _parse_shuffle(parser: Parser, state: OperationState) -> None:
    state.attrs["mode"] = parser.expect_pattern(WORD, "a mode, such as xor")[0]
    state.operands = [parser.parse_operand()]
    parser.expect_tokens(",")
    state.operands += parser.parse_operands()
    parse_colon(parser, state)
    state.results = [parse_operand_type(parser, state, 0), ScalarType(PRED)]


@dialect.printers.register_handler("gpu.shuffle")
def _format_shuffle(printer: Printer, op: Op) -> str:
    trailer = format_colon(printer, op, ["mode"]) + format_operand_type(printer, op, 0)
    return f" {op.attrs['mode']} {printer.format_values(op.operands)}{trailer}"


@dialect.parsers.register_handler("gpu.printf")
def _parse_printf(parser: Parser, state: OperationState) -> None:
    state.attrs["format"] = unquote_string(parser.expect_pattern(_STRING, "a format in quotes")[0])
    parser.parse_attr_dict(state)
    parser.accept_token(",")
    state.operands = parser.parse_operands()
    parse_trailer(parser, state, "operands")


@dialect.printers.register_handler("gpu.printf")
def _format_printf(printer: Printer, op: Op) -> str:
    types = printer.format_types([printer.get_type(name) for name in op.operands])
    values = f", {printer.format_values(op.operands)} : {types}" if op.operands else ""
    return f" {quote_string(op.attrs['format'])}{printer.format_attr_dict(op, ['format'])}{values}"
