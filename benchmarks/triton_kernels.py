"""Triton kernels of the usual kinds, compiled ahead of time with no GPU. Triton writes its log to standard error.

MLIR_ENABLE_DUMP=1 TRITON_ALWAYS_COMPILE=1 python benchmarks/triton_kernels.py KERNEL CAPABILITY 2> kernel.log

It prints the CPU seconds that the compilation took.
"""

import os
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def softmax(logits_ptr, result_ptr, row_count, width, logits_stride, result_stride, TILE: tl.constexpr = 256):
    lanes = tl.arange(0, TILE)
    for row in tl.range(tl.program_id(0), row_count, tl.num_programs(0), num_stages=3):
        logits = tl.load(logits_ptr + row * logits_stride + lanes, lanes < width, other=float("-inf"))
        weights = tl.exp(logits - tl.max(logits))
        tl.store(result_ptr + row * result_stride + lanes, weights / tl.sum(weights), lanes < width)


@triton.jit
def matmul(lhs_ptr, rhs_ptr, result_ptr, m, n, k, lhs_stride, rhs_stride, result_stride, TILE: tl.constexpr = 64):
    tile_row_count, band_size = tl.cdiv(m, TILE), 2 * tl.cdiv(n, TILE)
    band_start = tl.program_id(0) // band_size * 2
    band_height = tl.minimum(tile_row_count - band_start, 2)
    position = tl.program_id(0) % band_size
    rows = (band_start + position % band_height) * TILE + tl.arange(0, TILE)
    columns = position // band_height * TILE + tl.arange(0, TILE)
    depth = tl.arange(0, 32)
    lhs_tile = lhs_ptr + (rows % m)[:, None] * lhs_stride + depth[None, :]
    rhs_tile = rhs_ptr + depth[:, None] * rhs_stride + (columns % n)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(k, 32)):
        is_inside = depth < k - 32 * step
        total += tl.dot(tl.load(lhs_tile, is_inside[None, :], 0.0), tl.load(rhs_tile, is_inside[:, None], 0.0))
        lhs_tile += 32
        rhs_tile += 32 * rhs_stride
    total = tl.where(total < 0, total / 8, total)
    targets = result_ptr + rows[:, None] * result_stride + columns[None, :]
    tl.store(targets, total.to(tl.float16), (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def descriptor_matmul(lhs_ptr, rhs_ptr, result_ptr, m, n, k, TILE: tl.constexpr = 64):
    lhs = tl.make_tensor_descriptor(lhs_ptr, [m, k], [k, 1], [TILE, 32])
    rhs = tl.make_tensor_descriptor(rhs_ptr, [n, k], [k, 1], [TILE, 32])
    result = tl.make_tensor_descriptor(result_ptr, [m, n], [n, 1], [TILE, TILE])
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 32):
        total = tl.dot(lhs.load([row, start]), rhs.load([column, start]).T, total)
    result.store([row, column], total.to(tl.float16))


@triton.jit
def precise_matmul(lhs_ptr, rhs_ptr, result_ptr, k, TILE: tl.constexpr = 64):
    lanes, depth = tl.arange(0, TILE), tl.arange(0, 16)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 16):
        lhs = tl.load(lhs_ptr + lanes[:, None] * k + start + depth[None, :])
        rhs = tl.load(rhs_ptr + (start + depth[:, None]) * TILE + lanes[None, :])
        total = tl.dot(lhs, rhs, total, input_precision="tf32x3")
    tl.atomic_add(result_ptr + lanes[:, None] * TILE + lanes[None, :], total)


@triton.jit
def layer_norm(x_ptr, gain_ptr, bias_ptr, result_ptr, scale_ptr, width, stride, epsilon, TILE: tl.constexpr = 128):
    row_start = tl.program_id(0) * stride
    sums, squares = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        lanes = start + tl.arange(0, TILE)
        sums += tl.load(x_ptr + row_start + lanes, lanes < width, 0.0).to(tl.float32)
    mean = tl.sum(sums) / width
    for start in range(0, width, TILE):
        lanes = start + tl.arange(0, TILE)
        centered = tl.where(lanes < width, tl.load(x_ptr + row_start + lanes, lanes < width) - mean, 0.0)
        squares += centered * centered
    scale = tl.rsqrt(tl.sum(squares) / width + epsilon)
    tl.store(scale_ptr + tl.program_id(0), scale)
    for start in range(0, width, TILE):
        lanes = start + tl.arange(0, TILE)
        is_inside = lanes < width
        normalized = (tl.load(x_ptr + row_start + lanes, is_inside) - mean) * scale
        result = normalized * tl.load(gain_ptr + lanes, is_inside) + tl.load(bias_ptr + lanes, is_inside)
        tl.store(result_ptr + row_start + lanes, result, is_inside)


@triton.jit
def locked_scan(x_ptr, total_ptr, argmax_index_ptr, lock_index_ptr, row_count, width, TILE: tl.constexpr = 128):
    row, lanes = tl.program_id(0), tl.arange(0, TILE)
    if row >= row_count:
        return
    x = tl.load(x_ptr + row * width + lanes, lanes < width, 0.0)
    tl.store(argmax_index_ptr + row, tl.argmax(x, 0))
    running = tl.cumsum(x, 0, reverse=True)
    while tl.atomic_cas(lock_index_ptr, 0, 1) != 0:
        pass
    if row % 2 == 0:
        running += tl.load(total_ptr + lanes, lanes < width)
    tl.store(total_ptr + lanes, running, lanes < width)
    tl.debug_barrier()
    tl.atomic_xchg(lock_index_ptr, 0)


@triton.jit
def attention(query_ptr, key_ptr, value_ptr, result_ptr, length, head_stride, temperature, TILE: tl.constexpr = 64):
    head_start, features = tl.program_id(1) * head_stride, tl.arange(0, 32)
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row_offsets = head_start + rows[:, None] * 32 + features[None, :]
    queries = tl.load(query_ptr + row_offsets, rows[:, None] < length, 0.0)
    peak, denominator = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    numerator = tl.zeros((TILE, 32), tl.float32)
    for start in range(0, tl.minimum(length, (tl.program_id(0) + 1) * TILE), 32):
        columns = start + tl.arange(0, 32)
        column_offsets = head_start + columns[:, None] * 32 + features[None, :]
        keys = tl.load(key_ptr + column_offsets, columns[:, None] < length, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * temperature
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -1e6)
        next_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - next_peak[:, None]), tl.exp2(peak - next_peak)
        values = tl.load(value_ptr + column_offsets, columns[:, None] < length, 0.0)
        numerator = tl.dot(weights.to(tl.float16), values, numerator * decay[:, None])
        peak, denominator = next_peak, denominator * decay + tl.sum(weights, 1)
    tl.store(result_ptr + row_offsets, (numerator / denominator[:, None]).to(tl.float16), rows[:, None] < length)


_FLOAT32_KERNELS = (softmax, precise_matmul, locked_scan)


def get_parameter_type(kernel, parameter):
    """Return the Triton type of `parameter` of `kernel`, which its name determines."""
    if parameter.is_constexpr:
        return "constexpr"
    if parameter.name.endswith("_ptr"):
        return "*i32" if "index" in parameter.name else "*fp32" if kernel in _FLOAT32_KERNELS else "*fp16"
    return "fp32" if parameter.name in ("epsilon", "temperature") else "i32"


def compile_kernel(kernel, capability):
    """Compile `kernel` for `capability` as for a launch whose pointers and integers are multiples of 16."""
    signature = {parameter.name: get_parameter_type(kernel, parameter) for parameter in kernel.params}
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.is_constexpr}
    aligned = [index for index, type in enumerate(signature.values()) if type not in ("constexpr", "fp32")]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    triton.compile(triton.compiler.ASTSource(kernel, signature, defaults, hints), GPUTarget("cuda", capability, 32))


if __name__ == "__main__":
    start_seconds = sum(os.times()[:4])
    compile_kernel(globals()[sys.argv[1]], int(sys.argv[2]))
    print(sum(os.times()[:4]) - start_seconds)
