"""`linalg`'s named operations, each defined by the indexing maps and body of the equivalent `linalg.generic`."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from passlens.compiler.dialects.mlir.affine_maps import (
    AffineBinary,
    AffineInput,
    AffineMap,
    Expression,
    parse_affine_maps,
)
from passlens.compiler.dialects.mlir.memory.memref import EFFECTFUL
from passlens.compiler.dialects.mlir.per_thread import run_per_thread
from passlens.compiler.errors import InvalidIR
from passlens.compiler.ir import DType, Literal, MemRefType, Op, Region, ScalarType, Type
from passlens.compiler.ir.dtypes import INDEX, PRED
from passlens.compiler.ir.types import pack_types
from passlens.compiler.ops import DEFINITIONS, Array, Attr, Dialect, EvalContext, Value
from passlens.compiler.ops.constraints import require, require_dimensions, require_lengths
from passlens.compiler.ops.numerics import round_to_type

from .linalg import INPUTS, StructuredOp, evaluate_structured_op, get_output_indices, infer_structured_type

dialect = Dialect()

_PRODUCTS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_unsigned": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "quantized_matmul": "mk,kn,,,mn",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "quantized_batch_matmul": "bmk,bkn,,,bmn",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "mmt4d": "mkxz,nkyz,mnxy",
    "batch_mmt4d": "bmkxz,bnkyz,bmnxy",
    "contract": "",
}
_CONVOLUTIONS = """
    conv_1d conv_1d_nwc_wcf conv_1d_ncw_fcw conv_2d conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_nchw_fchw
    conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_nhwgc_gfhwc conv_3d conv_3d_ndhwc_dhwcf conv_3d_ncdhw_fcdhw
    depthwise_conv_1d_nwc_wc depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wcm depthwise_conv_2d_nhwc_hwc
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwcm depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ncdhw_cdhw
    depthwise_conv_3d_ndhwc_dhwcm conv_2d_nhwc_hwcf_q conv_2d_nhwc_fhwc_q conv_2d_nchw_fchw_q conv_3d_ndhwc_dhwcf_q
    depthwise_conv_2d_nhwc_hwc_q depthwise_conv_2d_nhwc_hwcm_q
"""
_POOLINGS = [
    f"pooling_{layout}_{kind}"
    for layout, count in (("nwc", 5), ("ncw", 2), ("nhwc", 5), ("nchw", 2), ("ndhwc", 3))
    for kind in ("sum", "max", "min", "max_unsigned", "min_unsigned")[:count]
]
_FUNCTIONS = {
    **{name: (f"arith.{name}f", f"arith.{name}i") for name in ("add", "sub", "mul")},
    **{name: (f"arith.{name}imumf", f"arith.{name}si") for name in ("max", "min")},
    **{f"{name}_unsigned": (f"arith.{name}imumf", f"arith.{name}ui") for name in ("max", "min")},
    "div": ("arith.divf", "arith.divsi"),
    "div_unsigned": ("", "arith.divui"),
    "negf": ("arith.negf", ""),
    "abs": ("math.absf", "math.absi"),
    "select": ("arith.select",) * 2,
    **{name: (f"math.{name}", "") for name in "exp log ceil floor round sqrt rsqrt tanh erf powf".split()},  # noqa: SIM905
}
"""The scalar operation of each function for floats and for integers."""
_ON_BOOLEANS = {"add": "arith.ori", "mul": "arith.andi"}
_ELEMENTWISE = (*_FUNCTIONS, "square", "reciprocal", "copy", "fill", "elemwise_unary", "elemwise_binary", "elementwise")
_ATTRS = [
    INPUTS,
    Attr("indexing_maps", "raw", None),
    *(Attr(name, "ints", None) for name in ("strides", "dilations", "dimensions", "permutation")),
    *(Attr(name, "enum", None) for name in ("cast", "fun", "kind")),
    Attr("payload", "string", None, mlir=None),
]


class _BodyBuilder:
    """Builds a scalar body."""

    def __init__(self, name: str, dtypes: Sequence[DType], is_unsigned: bool) -> None:
        self._name, self._is_unsigned, self._dtype = name, is_unsigned, dtypes[-1]
        self.params = [Op(f"{name}/{n}", "parameter", ScalarType(dtype)) for n, dtype in enumerate(dtypes)]
        self._ops: list[Op] = []

    def emit_op(self, kind: str, *operands: Op, **attrs: Any) -> Op:
        definition = DEFINITIONS.get(kind)
        if definition is None or len(operands) not in definition.arity:
            raise InvalidIR(f"the body cannot apply {kind or 'this function'} to {len(operands)} {self._dtype.mlir}")
        names, name = tuple(x.name for x in operands), f"{self._name}/{len(self.params) + len(self._ops)}"
        op = Op(name, kind, ScalarType(self._dtype), names, definition.complete_attrs(attrs))
        require(definition.infer(op, *(x.type for x in operands)) == op.type, f"{kind} does not return {op.type}")
        self._ops.append(op)
        return op

    def emit_cast(self, x: Op) -> Op:
        source, target, sign = x.dtype, self._dtype, "u" if self._is_unsigned else "s"
        if source is target:
            return x
        if source.is_inexact:
            name = f"fpto{sign}i" if not target.is_inexact else "extf" if source.bits < target.bits else "truncf"
        elif target.is_inexact or INDEX in (source, target):
            name = f"{sign}itofp" if target.is_inexact else "index_cast"
        else:
            name = f"ext{sign}i" if source.bits < target.bits else "trunci"
        return self.emit_op(f"arith.{name}", x)

    def emit_function(self, function: str, *operands: Op) -> Op:
        if function == "square":
            return self.emit_function("mul", *operands, *operands)
        if function == "reciprocal":
            return self.emit_function("div", self.emit_op("arith.constant", value=Literal(1, self._dtype)), *operands)
        if self._dtype is PRED and function in _ON_BOOLEANS:
            return self.emit_op(_ON_BOOLEANS[function], *operands)
        kinds = _FUNCTIONS.get(function.replace("_signed", ""), ("", ""))
        return self.emit_op(kinds[not self._dtype.is_inexact], *operands)

    def build_region(self, result: Op) -> Region:
        return Region(tuple(self.params), tuple(self._ops), (result.name,), (result.type,))


def _build_payload(name: str, attrs: Any, dtypes: Sequence[DType]) -> Region:
    body = _BodyBuilder(name, dtypes, "unsigned" in name or attrs["cast"] == "cast_unsigned")
    *ins, out = body.params
    if attrs["payload"]:
        return body.build_region(body.emit_op(attrs["payload"], *[out] * (name == "reduce"), *ins))
    if name in ("copy", "fill", "transpose", "broadcast"):
        return body.build_region(body.emit_cast(ins[0]))
    if name in _ELEMENTWISE:
        function = attrs["fun"] or attrs["kind"] or {"elemwise_unary": "exp", "elemwise_binary": "add"}.get(name, name)
        return body.build_region(
            body.emit_function(function, *(ins if function == "select" else map(body.emit_cast, ins)))
        )
    if name in _POOLINGS:
        return body.build_region(
            body.emit_function(name.split("_", 2)[2].replace("sum", "add"), out, body.emit_cast(ins[0]))
        )
    factors = [body.emit_cast(x) for x in ins[:2]]
    if ins[2:]:
        factors = [body.emit_function("sub", x, body.emit_cast(zero_point)) for x, zero_point in zip(factors, ins[2:])]
    return body.build_region(body.emit_function("add", out, body.emit_function("mul", *factors)))


def _build_maps_from_letters(
    operands: Sequence[str], index: Callable[[str, dict[str, AffineInput]], Expression] | None = None
) -> Any:
    """Return maps from a letter per dimension, with the output's loops first. `index` builds the first operand's."""
    letters = dict.fromkeys(operands[-1] + "".join(operands[1:] if index else operands) + operands[0])
    loops = {letter: AffineInput(position) for position, letter in enumerate(letters)}
    maps = [AffineMap(len(loops), tuple(loops[letter] for letter in operand)) for operand in operands]
    return [maps[0]._replace(results=tuple(index(x, loops) for x in operands[0])), *maps[1:]] if index else maps


def _build_window_maps(name: str, attrs: Any) -> list[AffineMap]:
    layouts = [word for word in name.split("_") if re.fullmatch("[ncdhwfgm]*w[ncdhwfgm]*", word)]
    spatial = "".join(x for x in "dhw" if x in layouts[0]) if layouts else "dhw"[-int(name[-2]) :]
    image, kernel = [*layouts, spatial, spatial][:2]
    output = (image.replace("c", "f") if "f" in kernel else image) + "m" * ("m" in kernel)
    strides, dilations = (attrs[key] or (1,) * len(spatial) for key in ("strides", "dilations"))
    require_lengths(len(spatial), strides=strides, dilations=dilations)

    def build_index(letter: str, loops: dict[str, AffineInput]) -> Expression:
        if (axis := spatial.find(letter)) < 0:
            return loops[letter]
        start = AffineBinary("*", loops[letter], strides[axis])
        return AffineBinary("+", start, AffineBinary("*", loops[letter.upper()], dilations[axis]))

    window = "".join(x.upper() if x in spatial else x for x in kernel)
    return list(_build_maps_from_letters([image, window, *[""] * 2 * name.endswith("_q"), output], build_index))


def _build_maps(name: str, attrs: Any, ranks: Sequence[int]) -> Sequence[AffineMap]:
    if attrs["indexing_maps"]:
        return parse_affine_maps(attrs["indexing_maps"])
    if name in _PRODUCTS:
        return list(_build_maps_from_letters(_PRODUCTS[name].split(",")))
    if "conv" in name or name in _POOLINGS:
        return _build_window_maps(name, attrs)
    rank, listed = max(ranks), attrs["permutation"] or attrs["dimensions"] or ()
    require_dimensions(listed, rank)
    loops = [[loop for loop in range(rank) if operand == rank or (operand and loop not in listed)] for operand in ranks]
    if name == "transpose":
        loops[1] = list(listed)
    return [AffineMap(rank, tuple(map(AffineInput, operand))) for operand in loops]


@lru_cache(maxsize=1 << 10)
def _build_structure(name: str, values: tuple[Any, ...], types: tuple[Any, ...], body: Region | None) -> StructuredOp:
    attrs = MappingProxyType({attr.name: value for attr, value in zip(_ATTRS, values)})
    maps = _build_maps(name, attrs, [len(x.shape) for x in types])
    return StructuredOp(maps, body or _build_payload(name, attrs, [x.dtype for x in types]))


def _get_structure(op: Op, types: Sequence[Type]) -> StructuredOp:
    """Return the maps and body of `op`. Only the generic form, `map` and `reduce` have an explicit body."""
    values = tuple(op.attrs[attr.name] for attr in _ATTRS)
    return _build_structure(op.kind.removeprefix("linalg."), values, tuple(types), next(iter(op.regions), None))


def _infer_named_type(op: Op, *operands: Type) -> Type:
    return infer_structured_type(op, operands, _get_structure(op, operands))


def _evaluate_named(ctx: EvalContext, *operands: Array) -> Value:
    return evaluate_structured_op(
        ctx, _get_structure(ctx.op, [ctx.producers[x].type for x in ctx.op.operands]), operands
    )


_NAMES = (*_PRODUCTS, *_CONVOLUTIONS.split(), *_POOLINGS, *_ELEMENTWISE, "transpose", "broadcast", "map", "reduce")
NAMED_OPS = [f"linalg.{name}" for name in _NAMES]
for _kind in NAMED_OPS:
    dialect.define_op(_kind, attrs=_ATTRS, regions=("body*",), traits=EFFECTFUL, writes=get_output_indices)(
        _infer_named_type
    ).define_eval(run_per_thread(_evaluate_named))


@dialect.define_op(
    "linalg.softmax", attrs=[INPUTS, Attr("dimension", "int")], traits=EFFECTFUL, writes=get_output_indices
)
def _infer_softmax_type(op: Op, x: MemRefType, out: Type) -> Type:
    require_dimensions([op.attrs["dimension"]], len(x.shape))
    return pack_types([] if isinstance(out, MemRefType) else [out])


@_infer_softmax_type.define_eval
def _evaluate_softmax(ctx: EvalContext, x: Array, out: Array) -> Value:
    axis, type = ctx.attrs["dimension"], ctx.get_operand(1).type
    dtype = ctx.get_operand(1).dtype
    powers = ctx.xp.exp(x - x.max(axis, keepdims=True)) if x.size else x
    value = round_to_type(ctx.device, powers / powers.sum(axis, keepdims=True), dtype, ctx.is_float64)
    if not isinstance(type, MemRefType):
        return value
    out[...] = value
    return ()
