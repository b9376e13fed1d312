"""Converts an HLO module to StableHLO, because buffers and kernels need MLIR. MLIR tensors have no layouts."""

import re
from dataclasses import replace

from passlens.compiler.asm.mlir.aliases import MlirSources
from passlens.compiler.asm.mlir.literals import quote_string
from passlens.compiler.dialects.hlo.conversions import get_major_to_minor
from passlens.compiler.dialects.hlo.elementwise import is_total_order
from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Elided, Module, Op, Region
from passlens.compiler.ir.lineage import Decline, Lineage
from passlens.compiler.ir.nodes import Verbatim
from passlens.compiler.ops import DEFINITIONS, Trait, describe_unsupported, has_trait
from passlens.compiler.ops.constraints import invert_permutation, take_at
from passlens.compiler.ops.custom_calls import parse_backend_config
from passlens.compiler.passes.rewriting.pattern_driver import Pass, Rules, rewrite_regions
from passlens.compiler.passes.rewriting.rewriter import PassContext, Rewriter

from .buffer_rewriting import decline_if_multi_device

rules = Rules()
_CONVERTED_ATTRS = ("size", "alpha", "spelling", "api_version", "operand_layouts")
"""HLO attributes that MLIR represents differently, or that do not affect values."""
_MLIR_DICTIONARY = re.compile(r"\{\s*\w+\s*=")


@rules.on("bitcast")
def expand_bitcast(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite the layout-dependent bitcast `op` to transposes, a reshape and a `bitcast-convert`."""
    (x,) = rewriter.get_operands(op)
    if x.dtype.bits != op.dtype.bits:
        return None
    order = get_major_to_minor(op)
    physical = rewriter.create_reshape(rewriter.create_transpose(x, get_major_to_minor(x)), take_at(op.shape, order))
    if x.dtype is not op.dtype:
        physical = rewriter.create_op("bitcast-convert", physical, type=physical.tensor.with_dtype(op.dtype))
    return rewriter.create_transpose(physical, invert_permutation(order))


@rules.on("compare")
def convert_compare_order(op: Op, rewriter: Rewriter) -> Op | None:
    """Rewrite the `order` attribute of the comparison `op` to `compare_type`."""
    if op.attrs["order"] is None:
        return None
    return rewriter.rebuild_op(op, order=None, compare_type="TOTALORDER" if is_total_order(op) else None)


@rules.on("convolution")
def expand_kernel_reversal(op: Op, rewriter: Rewriter) -> Op | None:
    """Drop the `convolution_kind` of `op`, and reverse the kernel explicitly if it is `dgrad`."""
    if op.attrs["convolution_kind"] is None:
        return None
    x, kernel = rewriter.get_operands(op)
    if op.attrs["convolution_kind"] == "dgrad":
        kernel = rewriter.create_op("reverse", kernel, dimensions=op.attrs["labels"].kernel[:-2])
    return rewriter.rebuild_op(op, x, kernel, convolution_kind=None)


def _get_mlir_config(op: Op) -> Verbatim:
    """Return the `backend_config` of the custom call `op` as an MLIR attribute, if it is in MLIR syntax."""
    config = dict(op.extra).get("backend_config", "")
    return (("mhlo.backend_config", config),) if op.kind == "custom-call" and _MLIR_DICTIONARY.match(config) else ()


def _get_unsupported_reason(op: Op) -> str | None:
    if part := describe_unsupported(op):
        return f"Passlens does not know {part}"
    if has_trait(op, Trait.LAYOUTS):
        return "its meaning depends on layouts"
    if op.kind == "custom-call" and (op.regions or (parse_backend_config(op) and not _get_mlir_config(op))):
        return "MLIR cannot represent its configuration or its computations"
    if op.attrs.get("has_bias"):
        layout = op.layout[0] if isinstance(op.layout, tuple) else op.layout
        return "its bias runs along the most minor dimension of its layout" if layout else None
    for attr in DEFINITIONS[op.kind].attrs:
        is_hlo_only = attr.mlir is None or attr.encoding == "raw"
        if is_hlo_only and attr.name not in _CONVERTED_ATTRS and op.attrs[attr.name] != attr.default:
            return f"MLIR cannot represent its attribute '{attr.name}'"
    return None


class _Converter:
    def __init__(self, module: Module) -> None:
        self._sources = module.sources
        self._locations: dict[str, str] = {"": ""}
        self._regions: dict[Region, Region] = {}
        self.aliases: dict[str, str] = {}

    def _convert_location(self, metadata: str) -> str:
        if metadata not in self._locations:
            scope, file, line, column, _ = self._sources.resolve_location(metadata)
            position = f"{quote_string(file)}:{line}:{column}" if file else ""
            name = scope and quote_string(scope)
            text = f"{name}({position})" if name and position else name or position
            self._locations[metadata] = text and self.aliases.setdefault(text, f"#loc{len(self.aliases) + 1}")
        return self._locations[metadata]

    def _convert_op(self, op: Op) -> Op:
        regions = tuple(map(self.convert_region, op.regions))
        attrs = {**op.attrs, "api_version": None, "operand_layouts": None} if op.kind == "custom-call" else op.attrs
        if isinstance(attrs.get("value"), Elided):
            attrs = {"value": Elided("dense_resource<__elided__>")}
        location = self._convert_location(op.location)
        return Op(op.name, op.kind, op.type, op.operands, attrs, regions, _get_mlir_config(op), location)

    def convert_region(self, region: Region) -> Region:
        if region not in self._regions:
            params, ops = (tuple(map(self._convert_op, part)) for part in (region.params, region.ops))
            self._regions[region] = replace(region, params=params, ops=ops)
        return self._regions[region]


def _run_pass(context: PassContext) -> Module:
    if context.module.dialect != "hlo" or decline_if_multi_device(context):
        return context.module
    try:
        module = rewrite_regions(context, rules.apply_rules)
        declines = [
            Decline("convert", op.name, reason) for op in module.iter_ops() if (reason := _get_unsupported_reason(op))
        ]
    except CannotExecute as error:
        declines = [Decline("convert", context.module.entries[0].body.results[0], str(error))]
    if declines:
        context.lineage = Lineage(declines=declines)
        return context.module
    converter = _Converter(module)
    functions = {
        name: replace(f, body=converter.convert_region(f.body), extra=()) for name, f in module.functions.items()
    }
    aliases = "\n".join(f"{alias} = loc({text})" for text, alias in converter.aliases.items())
    return Module(module.name, "stablehlo", functions, module.entry, (), MlirSources(aliases))


PASS = Pass("hlo-to-stablehlo", "Convert an HLO module to StableHLO, without layouts.", _run_pass)
