"""Small test modules that contain one `gpu.launch`."""

import functools
import math

import numpy as np
from hypothesis import strategies as st

_COMPUTE_DTYPES = {"i8": "i1", "i32": "i4", "i64": "i8", "f32": "f4", "f64": "f8", "f16": "f4", "bf16": "f4"}


def _make_unsigned(combine):
    return lambda a, b: combine(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")).view(a.dtype)


_COMMON_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
INTEGER_COMBINERS = _COMMON_COMBINERS | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
INTEGER_COMBINERS |= {
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": _make_unsigned(np.maximum),
    "minui": _make_unsigned(np.minimum),
}
FLOAT_COMBINERS = _COMMON_COMBINERS | {
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
}
FLOAT_COMBINERS |= {"maxf": np.fmax, "minf": np.fmin}
FIRST_NONZERO = """{
  ^bb(%a: i32, %b: i32):
    %zero = arith.constant 0 : i32
    %is_zero = arith.cmpi eq, %a, %zero : i32
    %first = arith.select %is_zero, %b, %a : i32
    gpu.yield %first : i32
  }"""
"""Associative, but not commutative, so it shows whether threads are combined in order."""
REDUCTIONS = [
    *(("i32", kind) for kind in INTEGER_COMBINERS),
    *(("f32", kind) for kind in FLOAT_COMBINERS),
    ("i32", "region"),
]
REDUCTIONS += [("i8", "maxui"), ("i64", "add"), ("f64", "mul"), ("f16", "max"), ("bf16", "min")]
BLOCKS = st.sampled_from([(1, 1, 1), (32, 1, 1), (33, 1, 1), (64, 2, 1), (1000, 1, 1), (16, 8, 8)]) | st.tuples(
    st.integers(1, 13), st.integers(1, 5), st.integers(1, 4)
)


def create_launch_module(body, block=(4, 1, 1), blocks=1, dtype="i32", memory="", has_constant_sizes=True):
    """Return a module that runs `body`, in which %x is the thread's element of %in and [%bx, %t] is its index."""
    type = f"memref<{blocks}x{math.prod(block)}x{dtype}>"
    sizes = "".join(
        f"  %n{axis} = arith.constant {size} : index\n  %hidden{axis} = arith.muli %n{axis}, %one : index\n"
        for axis, size in zip("xyz", block)
    )
    threads = ", ".join(f"%s{axis} = %{'n' if has_constant_sizes else 'hidden'}{axis}" for axis in "xyz")
    return f"""func.func @main(%in: {type}, %out: {type}) {{
  %one = arith.constant 1 : index
  %blocks = arith.constant {blocks} : index
{sizes}  gpu.launch blocks(%bx, %by, %bz) in (%gx = %blocks, %gy = %one, %gz = %one)
      threads(%tx, %ty, %tz) in ({threads}) {memory} {{
    %plane = arith.muli %tz, %sy : index
    %row = arith.addi %plane, %ty : index
    %start = arith.muli %row, %sx : index
    %t = arith.addi %start, %tx : index
    %x = memref.load %in[%bx, %t] : {type}
    {body.replace("BUFFER", type)}
    gpu.terminator
  }}
  return
}}"""


def create_all_reduce_case(dtype, kind, block, is_uniform=True, **options):
    """Return the module, inputs and expected output of a `kind` all-reduce, whose result is exact in any order."""
    random, shape = np.random.default_rng(block), (2, math.prod(block))
    x = random.integers(-100, 100, shape).astype(_COMPUTE_DTYPES[dtype])
    if kind == "mul":
        x = np.where(random.random(shape) < 8 / shape[1], x.dtype.type(2), np.sign(x + 0.5).astype(x.dtype))
    elif kind in ("and", "or", "region"):
        x = np.where(random.random(shape) < 2 / shape[1], x, x.dtype.type(-(kind == "and")))
    elif dtype == "f32" and kind != "add":
        x[0, -1] = np.nan
    combine = (INTEGER_COMBINERS if dtype[0] == "i" else FLOAT_COMBINERS).get(kind, lambda a, b: np.where(a == 0, b, a))
    expected = np.broadcast_to(functools.reduce(combine, np.ascontiguousarray(x.T))[:, None], shape)
    uniform = "uniform" * is_uniform
    arguments = f"%x {uniform} {FIRST_NONZERO}" if kind == "region" else f"{kind} %x {uniform} {{}}"
    body = f"%total = gpu.all_reduce {arguments} : ({dtype}) -> ({dtype})\n memref.store %total, %out[%bx, %t] : BUFFER"
    return create_launch_module(body, block, 2, dtype, **options), [x, np.zeros_like(x)], expected


ALL_REDUCE_IN_LOOP = """%zero = arith.constant 0 : index
    %three = arith.constant 3 : index
    %last = scf.for %i = %zero to %three step %one iter_args(%value = %x) -> (i32) {
      %sum = gpu.all_reduce add %value uniform {} : (i32) -> (i32)
      %most = gpu.all_reduce maxsi %x uniform {} : (i32) -> (i32)
      %spread = arith.xori %sum, %x : i32
      %next = arith.subi %spread, %most : i32
      scf.yield %next : i32
    }
    memref.store %last, %out[%bx, %t] : BUFFER"""
SHUFFLE = """%offset = arith.constant {offset} : i32
    %width = arith.constant {width} : i32
    %moved, %valid = gpu.shuffle {mode} %x, %offset, %width : i32
    %absent = arith.constant -1 : i32
    %y = arith.select %valid, %moved, %absent : i32
    memref.store %y, %out[%bx, %t] : BUFFER"""
SHARED = "memref<40xi32, #gpu.address_space<workgroup>>"
REVERSE_IN_SHARED_MEMORY = f"""memref.store %x, %tile[%t] : {SHARED}
    gpu.barrier
    %last = arith.constant 39 : index
    %mirror = arith.subi %last, %t : index
    %y = memref.load %tile[%mirror] : {SHARED}
    memref.store %y, %out[%bx, %t] : BUFFER"""
COUNT_HALVINGS = """%zero = arith.constant 0 : i32
    %unit = arith.constant 1 : i32
    %rest, %count = scf.while (%value = %x, %steps = %zero) : (i32, i32) -> (i32, i32) {
      %more = arith.cmpi sgt, %value, %zero : i32
      scf.condition(%more) %value, %steps : i32, i32
    } do {
    ^bb0(%a: i32, %b: i32):
      %half = arith.shrui %a, %unit : i32
      %next = arith.addi %b, %unit : i32
      scf.yield %half, %next : i32, i32
    }
    memref.store %count, %out[%bx, %t] : BUFFER"""


def create_iota_inputs(*shape):
    """Return inputs of `shape` for `create_launch_module`: 0, 1, 2, ... and a zeroed output."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape), np.zeros(shape, np.int32)
