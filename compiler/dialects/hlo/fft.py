"""Fourier transforms."""

from collections.abc import Sequence

from passlens.compiler.ir import Op, TensorType, Type
from passlens.compiler.ir.dtypes import C64, C128, F32, F64
from passlens.compiler.ops import Array, Attr, Dialect, EvalContext
from passlens.compiler.ops.constraints import require
from passlens.compiler.ops.indexing import IndexingMap, map_rows

dialect = Dialect()


@dialect.define_op(
    "fft",
    attrs=[
        Attr("fft_type", "enum", enum="fft_type", choices=("FFT", "IFFT", "RFFT", "IRFFT")),
        Attr("fft_length", "ints"),
    ],
    syntax="{operands}, type = {fft_type}, length = {fft_length} :function",
)
def _infer_fft_type(op: Op, x: TensorType) -> Type:
    kind, length = op.attrs.values()
    require(0 < len(length) <= x.rank, f"fft_length {list(length)} must have 1 to {x.rank} entries")
    require(x.dtype in ((F32, F64) if kind == "RFFT" else (C64, C128)), f"{kind} does not take {x.dtype.name}")
    batch, spectrum_shape = x.shape[: -len(length)], (*length[:-1], length[-1] and length[-1] // 2 + 1)
    require(
        x.shape == batch + (spectrum_shape if kind == "IRFFT" else length),
        f"{x} does not fit fft_length {list(length)}",
    )
    if kind == "RFFT":
        return TensorType(C64 if x.dtype is F32 else C128, batch + spectrum_shape)
    return TensorType(x.dtype.component, batch + length) if kind == "IRFFT" else x


@_infer_fft_type.define_indexing
def _map_fft_indices(op: Op, operands: Sequence[Op]) -> Sequence[IndexingMap]:
    rank = len(op.shape)
    return [map_rows(rank, *range(rank - len(op.attrs["fft_length"]), rank))]


@_infer_fft_type.define_eval
def _evaluate_fft(ctx: EvalContext, x: Array) -> Array:
    kind, length = ctx.attrs.values()
    if not x.size:
        return ctx.xp.zeros(ctx.shape)
    return getattr(ctx.xp.fft, f"{kind.lower()}n")(x, length, tuple(range(-len(length), 0)))
