"""One StableHLO module for each operation, at any size. Tests compare them with XLA, and a benchmark times them.

A case is `operand types -> result types | text`, with the sizes R = side, P = R - 1, H = R / 2, Q = R / 4, N = R * R
and S = N / 4.
"""

import re

_MLIR = {"pred": "i1", "c64": "complex<f32>", "c128": "complex<f64>", "f8": "f8E4M3FN"}
_SHORT_TYPE = re.compile(r"(?<![\w%])(pred|[a-z]{1,2}\d\w*)\[([\d?,]*)\]")
_SIZE = re.compile(r"(?<![\w.%#])[RHQNPS](?![\w.])")


def _format_region(type, *kinds):
    """Return a combiner region that applies each of `kinds` to one pair of scalars of `type`."""
    params = ", ".join(f"%{side}{n}: {type}[]" for side in "ab" for n in range(len(kinds)))
    lines = [f"%r{n} = stablehlo.{kind} %a{n}, %b{n} : {type}[]" for n, kind in enumerate(kinds)]
    results = ", ".join(f"%r{n}" for n in range(len(kinds)))
    return (
        f"{{ ^bb0({params}): {' '.join(lines)} stablehlo.return {results} : {', '.join([type + '[]'] * len(kinds))} }}"
    )


def _format_order(direction, others=""):
    compare = f"%p = stablehlo.compare {direction}, %a, %b, TOTALORDER : (f32[], f32[]) -> pred[]"
    return f"{{ ^bb0(%a: f32[], %b: f32[]{others}): {compare} stablehlo.return %p : pred[] }}"


_ARGMAX = """{ ^bb0(%a: f32[], %i: i32[], %b: f32[], %j: i32[]):
  %above = stablehlo.compare GT, %a, %b : (f32[], f32[]) -> pred[]
  %tied = stablehlo.compare EQ, %a, %b : (f32[], f32[]) -> pred[]
  %earlier = stablehlo.compare LT, %i, %j : (i32[], i32[]) -> pred[]
  %both = stablehlo.and %tied, %earlier : pred[]
  %wins = stablehlo.or %above, %both : pred[]
  %value = stablehlo.select %above, %a, %b : pred[], f32[]
  %index = stablehlo.select %wins, %i, %j : pred[], i32[]
  stablehlo.return %value, %index : f32[], i32[] }"""
_TWO_KEYS = """{ ^bb0(%i: i32[], %j: i32[], %a: f32[], %b: f32[]):
  %first = stablehlo.compare LT, %i, %j : (i32[], i32[]) -> pred[]
  %tied = stablehlo.compare EQ, %i, %j : (i32[], i32[]) -> pred[]
  %second = stablehlo.compare LT, %a, %b : (f32[], f32[]) -> pred[]
  %both = stablehlo.and %tied, %second : pred[]
  %p = stablehlo.or %first, %both : pred[]
  stablehlo.return %p : pred[] }"""
_BRANCHES = ", ".join(
    f"{{ %y = stablehlo.{kind} %1 : f32[N] stablehlo.return %y : f32[N] }}" for kind in ("negate", "abs")
)
_LOOP = """{ ^bb0(%i: i32[], %x: f32[N]):
  %p = stablehlo.compare GT, %i, %izero : (i32[], i32[]) -> pred[]
  stablehlo.return %p : pred[] }, { ^bb0(%i: i32[], %x: f32[N]):
  %j = stablehlo.subtract %i, %one : i32[]
  %y = stablehlo.multiply %x, %x : f32[N]
  stablehlo.return %j, %y : i32[], f32[N] }"""
_CONSTANTS = {
    "%zero": "dense<0.0> : f32[]",
    "%least": "dense<0xFF800000> : f32[]",
    "%izero": "dense<0> : i32[]",
    "%one": "dense<1> : i32[]",
    "%square": "dense<R> : i32[2]",
    "%ones": "dense<1> : i32[2]",
    "%zeros": "dense<0> : i32[2]",
    "%row": "dense<[1, R]> : i32[2]",
    "%edges": "dense<1> : i32[2,2]",
}
_ROWS = "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1"
_POINTS = "inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
_SCATTER = f"{{scatter_dimension_numbers = #stablehlo.scatter<{_POINTS}>}}"
_POOL = "{window_dimensions = array<i64: 2, 2>, window_strides = array<i64: 2, 2>}"
_CONVOLUTION = (
    "dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>, batch_group_count = 1 : i64"
)
_SAME = f"{_CONVOLUTION}, padding = dense<1> : i64[2,2]"
_DOT = "{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>}"
_NORM = "{epsilon = 0.001 : f32, feature_index = 1 : i64}"
_GROUPS = "replica_groups = dense<0> : i64[1,1]"
_OVERWRITE = "{ ^bb0(%a: f32[], %b: f32[]): stablehlo.return %b : f32[] }"
_ADD, _MAX = _format_region("f32", "add"), _format_region("f32", "maximum")

_ELEMENTWISE = {
    "f32[N] -> f32[N]": "abs cbrt ceil cosine exponential exponential_minus_one floor log log_plus_one logistic negate "
    "round_nearest_afz round_nearest_even rsqrt sign sine sqrt tan tanh chlo.acos chlo.acosh chlo.asin chlo.asinh "
    "chlo.atan chlo.atanh chlo.bessel_i1e chlo.cosh chlo.digamma chlo.erf chlo.erf_inv chlo.erfc chlo.lgamma chlo.sinh "
    "chlo.square",
    "f32[N], f32[N] -> f32[N]": "add atan2 divide maximum minimum multiply power remainder subtract chlo.next_after "
    "chlo.zeta",
    "i32[N] -> i32[N]": "count_leading_zeros not popcnt sign/i32",
    "i32[N], i32[N] -> i32[N]": "and or xor shift_left shift_right_arithmetic shift_right_logical divide/i32 "
    "remainder/i32 power/i32",
    "bf16[N], bf16[N] -> bf16[N]": "add/bf16",
    "f16[N], f16[N] -> f16[N]": "add/f16",
    "c64[N], c64[N] -> c64[N]": "multiply/c64 divide/c64",
    "c64[N] -> c64[N]": "exponential/c64",
    "c64[N] -> f32[N]": "real imag abs/c64",
    "f32[N], f32[N] -> c64[N]": "complex",
    "f32[N] -> pred[N]": "is_finite",
    "f32[N] -> i32[N]": "convert bitcast_convert",
    "f32[N] -> bf16[N]": "convert/bf16",
    "f32[N] -> f8[N]": "convert/f8",
    "f32[N] -> ui8[N,4]": "bitcast_convert/ui8",
    "f32[N], f32[N], f32[N] -> f32[N]": "clamp",
    "pred[N], f32[N], f32[N] -> f32[N]": "select",
    "f32[R,R] -> f32[N]": "reshape",
    "f32[N] -> f32[N] ": "optimization_barrier",
}
CASES = {
    **{name: f"{types.strip()} | ()" for types, names in _ELEMENTWISE.items() for name in names.split()},
    "compare": "f32[N], f32[N] -> pred[N] | () {comparison_direction = #stablehlo<comparison_direction LT>}",
    "reduce_precision": "f32[N] -> f32[N] | () {exponent_bits = 5 : i32, mantissa_bits = 10 : i32}",
    "constant": " -> f32[N] | () {value = dense<1.5> : f32[N] }",
    "iota": " -> f32[R,R] | () {iota_dimension = 1 : i64}",
    "broadcast_in_dim": "f32[R] -> f32[R,R] | () {broadcast_dimensions = array<i64: 0>}",
    "transpose": "f32[R,R] -> f32[R,R] | () {permutation = array<i64: 1, 0>}",
    "reverse": "f32[R,R] -> f32[R,R] | () {dimensions = array<i64: 1>}",
    "slice": "f32[R,R] -> f32[R,H] | () {start_indices = array<i64: 0, 1>, limit_indices = array<i64: R, R>, "
    "strides = array<i64: 1, 2>}",
    "concatenate": "f32[R,H], f32[R,H] -> f32[R,R] | () {dimension = 1 : i64}",
    "pad": "f32[R,H], f32[] -> f32[R,R] | () {edge_padding_low = array<i64: 1, 0>, "
    "edge_padding_high = array<i64: -1, 1>, interior_padding = array<i64: 0, 1>}",
    "dynamic_slice": "f32[R,R], i32[], i32[] -> f32[R,H] | () {slice_sizes = array<i64: R, H>}",
    "dynamic_update_slice": "f32[R,R], f32[H,H], i32[], i32[] -> f32[R,R] | ()",
    "gather": f"f32[R,R], i32[R] -> f32[R,R] | () {{dimension_numbers = #stablehlo.gather<{_ROWS}>, "
    "slice_sizes = array<i64: 1, R>}",
    "gather/points": "f32[N], i32[N] -> f32[N] | () {dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], "
    "start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>}",
    "scatter": f"f32[N], i32[N], f32[N] -> f32[N] | () ({_ADD}) {_SCATTER}",
    "scatter/max": f"f32[N], i32[N], f32[N] -> f32[N] | () ({_MAX}) {_SCATTER}",
    "scatter/set": f"f32[N], i32[N], f32[N] -> f32[N] | () ({_OVERWRITE}) {_SCATTER}",
    "scatter/rows": f"f32[R,R], i32[R], f32[R,R] -> f32[R,R] | () ({_ADD}) "
    + _SCATTER.replace("<", "<update_window_dims = [1], "),
    "reduce": f"f32[R,R] -> f32[R] | (%0, %zero) ({_ADD}) {{dimensions = array<i64: 1>}}",
    "reduce/short": f"f32[S,4] -> f32[S] | (%0, %zero) ({_ADD}) {{dimensions = array<i64: 1>}}",
    "reduce/max": f"f32[R,R] -> f32[R] | (%0, %least) ({_MAX}) {{dimensions = array<i64: 0>}}",
    "reduce/xor": f"i32[R,R] -> i32[R] | (%0, %izero) ({_format_region('i32', 'xor')}) {{dimensions = array<i64: 1>}}",
    "reduce/argmax": f"f32[R,R], i32[R,R] -> f32[R], i32[R] | (%0, %1, %least, %izero) ({_ARGMAX}) "
    "{dimensions = array<i64: 1>}",
    "reduce_window": f"f32[R,R] -> f32[H,H] | (%0, %least) ({_MAX}) {_POOL}",
    "reduce_window/cumsum": f"f32[R,R] -> f32[R,R] | (%0, %zero) ({_ADD}) "
    "{window_dimensions = array<i64: 1, R>, padding = dense<[[0, 0], [P, 0]]> : i64[2,2] }",
    "select_and_scatter": f"f32[R,R], f32[H,H] -> f32[R,R] | (%0, %1, %zero) ({_format_order('GE')}, {_ADD}) {_POOL}",
    "map": f"f32[N], f32[N] -> f32[N] | () ({_ADD}) {{dimensions = array<i64: 0>}}",
    "sort": f"f32[N] -> f32[N] | () ({_format_order('LT')}) {{dimension = 0 : i64}}",
    "sort/pairs": f"f32[R,R], i32[R,R] -> f32[R,R], i32[R,R] | () ({_format_order('GT', ', %i: i32[], %j: i32[]')}) "
    "{dimension = 1 : i64, is_stable = true}",
    "sort/two keys": f"i32[N], f32[N] -> i32[N], f32[N] | () ({_TWO_KEYS}) {{dimension = 0 : i64, is_stable = true}}",
    "chlo.top_k": "f32[R,R] -> f32[R,4], i32[R,4] | () {k = 4 : i64}",
    "dot_general": f"f32[R,R], f32[R,R] -> f32[R,R] | () {_DOT}",
    "dot_general/vector": f"f32[R,R], f32[R] -> f32[R] | () {_DOT}",
    "dot_general/i8": f"i8[R,R], i8[R,R] -> i32[R,R] | () {_DOT}",
    "convolution": f"f32[1,Q,Q,16], f32[3,3,16,16] -> f32[1,Q,Q,16] | () {{{_SAME}, feature_group_count = 1 : i64}}",
    "convolution/depthwise": f"f32[1,Q,Q,16], f32[3,3,1,16] -> f32[1,Q,Q,16] | () {{{_SAME}, "
    "feature_group_count = 16 : i64}",
    "fft": "c64[R,R] -> c64[R,R] | () {fft_type = #stablehlo<fft_type FFT>, fft_length = array<i64: R>}",
    "cholesky": "f32[R,R] -> f32[R,R] | () {lower = true}",
    "triangular_solve": "f32[R,R], f32[R,R] -> f32[R,R] | () {left_side = true, lower = true, unit_diagonal = false, "
    "transpose_a = #stablehlo<transpose NO_TRANSPOSE>}",
    "batch_norm_inference": f"f32[R,R], f32[R], f32[R], f32[R], f32[R] -> f32[R,R] | () {_NORM}",
    "batch_norm_training": f"f32[R,R], f32[R], f32[R] -> f32[R,R], f32[R], f32[R] | () {_NORM}",
    "batch_norm_grad": f"f32[R,R], f32[R], f32[R], f32[R], f32[R,R] -> f32[R,R], f32[R], f32[R] | () {_NORM}",
    "rng_bit_generator": "ui64[2] -> ui64[2], ui32[N] | () {rng_algorithm = #stablehlo<rng_algorithm THREE_FRY>}",
    "rng_bit_generator/philox": "ui64[3] -> ui64[3], ui32[N] | () {rng_algorithm = #stablehlo<rng_algorithm PHILOX>}",
    "if": f"pred[], f32[N] -> f32[N] | (%0) ({_BRANCHES})",
    "case": f"i32[], f32[N] -> f32[N] | (%0) ({_BRANCHES})",
    "while": f"i32[], f32[N] -> i32[], f32[N] | () ({_LOOP})",
    "get_dimension_size": "f32[N] -> i32[] | () {dimension = 0 : i64}",
    "dynamic_iota": " -> f32[R,R] | (%square) {iota_dimension = 0 : i64}",
    "dynamic_reshape": "f32[N] -> f32[R,R] | (%0, %square)",
    "dynamic_broadcast_in_dim": "f32[R] -> f32[R,R] | (%0, %square) {broadcast_dimensions = array<i64: 1>}",
    "dynamic_pad": "f32[P,P] -> f32[R,R] | (%0, %zero, %ones, %zeros, %zeros)",
    "dynamic_gather": f"f32[R,R], i32[R] -> f32[R,R] | (%0, %1, %row) "
    f"{{dimension_numbers = #stablehlo.gather<{_ROWS}>}}",
    "dynamic_conv": "f32[1,Q,Q,16], f32[3,3,16,16] -> f32[1,Q,Q,16] | (%0, %1, %edges) "
    f"{{{_CONVOLUTION}, feature_group_count = 1 : i64}}",
    "all_reduce": f"f32[N] -> f32[N] | () ({_ADD}) {{{_GROUPS} }}",
    "all_gather": f"f32[N] -> f32[N] | () {{{_GROUPS}, all_gather_dim = 0 : i64}}",
    "reduce_scatter": f"f32[N] -> f32[N] | () ({_ADD}) {{{_GROUPS}, scatter_dimension = 0 : i64}}",
    "all_to_all": f"f32[R,R] -> f32[R,R] | () {{{_GROUPS}, split_dimension = 0 : i64, concat_dimension = 1 : i64, "
    "split_count = 1 : i64}",
    "collective_permute": "f32[N] -> f32[N] | () {source_target_pairs = dense<0> : i64[1,2] }",
    "replica_id": " -> ui32[] | ()",
    "partition_id": " -> ui32[] | ()",
}


def _format_tensor(match):
    return f"tensor<{''.join(size + 'x' for size in match[2].split(',') if size)}{_MLIR.get(match[1], match[1])}>"


def expand_short_types(text):
    """Return `text` with each short type expanded, so that `f32[2,?]` becomes `tensor<2x?xf32>`."""
    return _SHORT_TYPE.sub(_format_tensor, text)


def build_operation_module(name, side):
    """Return the module of case `name` for the size `side`, a multiple of 4."""
    signature, text = CASES[name].split(" | ", 1)
    params, results = (re.findall(r"\w+\[.*?\]", types) for types in signature.split("->"))
    operands, rest = text[1:].split(")", 1)
    operands = operands.split(", ") if operands else [f"%{n}" for n in range(len(params))]
    types = [params[int(x[1:])] if x[1:].isdigit() else _CONSTANTS[x].split(" : ")[1] for x in operands]
    kind, outputs = name.partition("/")[0], ", ".join(f"%out{n}" for n in range(len(results)))
    lines = [
        f"func.func @main({', '.join(f'%{n}: {type}' for n, type in enumerate(params))}) -> ({', '.join(results)}) {{",
        *(f"{key} = stablehlo.constant {value} " for key, value in _CONSTANTS.items() if re.search(rf"{key}\b", text)),
        f'{outputs} = "{kind if "." in kind else "stablehlo." + kind}"({", ".join(operands)}){rest}',
        f": ({', '.join(types)}) -> ({', '.join(results)})",
        f"return {outputs} : {', '.join(results)} }}",
    ]
    sizes = {"R": side, "P": side - 1, "H": side // 2, "Q": side // 4, "N": side * side, "S": side * side // 4}
    return expand_short_types(_SIZE.sub(lambda match: str(sizes[match[0]]), "\n".join(lines)))


def build_xla_module(name, side):
    """Return the module of case `name` for XLA, which needs a static convolution in place of `dynamic_conv`."""
    return build_operation_module("convolution" if name == "dynamic_conv" else name, side)
