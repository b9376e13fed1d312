"""The device functions that generated kernels call. A kernel's source includes only those that it uses."""

import re

_MIN_MAX_TEMPLATE = """\
// NaN propagates, and +0 is greater than -0.
template <class T> __device__ T {name}imum(T a, T b) {{
  if (a == b) return (copysign(1.0, (double)a) {order} 0) ? a : b;
  return (a {order} b || a != a) ? a : b;
}}
#if __CUDA_ARCH__ >= 800
__device__ float {name}imum(float a, float b) {{
  asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}}
#endif"""
_MIN_MAX_NUMBER_TEMPLATE = (
    "template <class T> __device__ T {0}_number(T a, T b) {{ return a != a ? b : b != b ? a : {0}imum(a, b); }}"
)

# Each entry may use the entries before it.
_HELPERS = {
    "__half": "#include <cuda_fp16.h>",
    "__nv_bfloat16": "#include <cuda_bf16.h>",
    "INF": "#define INF __int_as_float(0x7f800000)",
    "bit_cast": """\
template <class To, class From> __device__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}""",
    "widen_bf16": """\
// The conversion in cuda_bf16.h is inline assembly, which the optimizer neither hoists nor merges.
__device__ float widen_bf16(__nv_bfloat16 x) {
  return bit_cast<float>((unsigned)bit_cast<unsigned short>(x) << 16);
}""",
    "Pack": """\
// Adjacent elements, read or written up to 16 bytes at a time.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };""",
    "maximum": _MIN_MAX_TEMPLATE.format(name="max", order=">"),
    "minimum": _MIN_MAX_TEMPLATE.format(name="min", order="<"),
    "max_number": _MIN_MAX_NUMBER_TEMPLATE.format("max"),
    "min_number": _MIN_MAX_NUMBER_TEMPLATE.format("min"),
    "divide_bf16": """\
// For bf16 operands, this rounds to the same bf16 as a / b, and a loop-invariant b costs only one reciprocal.
// The scale is exact, and keeps the reciprocal normal.
__device__ float divide_bf16(float a, float b) {
  const float scale = fabsf(b) < 0x1p-64f ? 0x1p8f : fabsf(b) > 0x1p64f ? 0x1p-8f : 1.0f;
  return (a * scale) * (1.0f / (b * scale));
}""",
    "saturate": """\
template <class To, class From> __device__ To saturate(From x, To low, To high) {
  return x != x ? 0 : x <= (From)low ? low : x >= (From)high ? high : (To)x;
}""",
    "safe_remainder": """\
template <class T> __device__ T safe_remainder(T a, T b) {
  return b == 0 ? a : (b < 1 && b == (T)-1) ? 0 : a % b;
}""",
    "safe_divide": """\
// Division by zero sets every bit, and overflow wraps.
template <class T> __device__ T safe_divide(T a, T b) {
  return b == 0 ? (T)-1 : (b < 1 && b == (T)-1) ? (T)(0ull - a) : a / b;
}""",
    "rounded_divide": """\
template <class T> __device__ T rounded_divide(T a, T b, int direction) {
  const bool steps = safe_remainder(a, b) != 0 && ((a < 0) == (b < 0)) == (direction > 0);
  return (T)((unsigned long long)safe_divide(a, b) + (steps ? direction : 0));
}""",
    "threads_in_block": "__device__ int threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }",
    "thread_in_block": """\
__device__ int thread_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }""",
    "shuffle": """\
// The first `active_lanes` lanes call this. A lane whose source is inactive or past `width` keeps its own value.
template <class T> __device__ T shuffle(T value, long long source, int width, int active_lanes) {
  const int lane = thread_in_block() % 32, present = threads_in_block() - thread_in_block() + lane;
  const int lanes = active_lanes < present ? active_lanes : present;
  const bool exists = source >= 0 && source < 32 && source < width && source < lanes;
  return (T)__shfl_sync(lanes < 32 ? (1u << lanes) - 1 : 0xffffffffu, value, exists ? (int)source : lane);
}""",
    "all_reduce": """\
template <class T, class Combine> __device__ T all_reduce(T value, T* slots, Combine combine) {
  const int thread = thread_in_block(), lane = thread % 32;
  for (int offset = 1; offset < 32; offset *= 2) {
    const T other = shuffle(value, lane + offset, 32, 32);
    if (lane + offset < 32 && thread + offset < threads_in_block()) value = combine(value, other);
  }
  if (lane == 0) slots[thread / 32] = value;
  __syncthreads();
  value = slots[0];
  for (int warp = 1; warp * 32 < threads_in_block(); ++warp) value = combine(value, slots[warp]);
  __syncthreads();
  return value;
}""",
}


def collect_device_functions(code: str) -> list[str]:
    """Return the source of each device function that `code` uses, directly or indirectly, in dependency order."""
    words, needed = set(re.findall(r"\w+", code)), []
    for name, text in reversed(_HELPERS.items()):
        if name in words:
            needed.append(text)
            words.update(re.findall(r"\w+", text))
    return needed[::-1]
