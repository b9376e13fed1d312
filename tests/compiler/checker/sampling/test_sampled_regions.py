"""Verdicts on snapshots whose arrays could not be allocated."""

import tracemalloc

import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.driver.reducer.reproducer import build_reproducer_files, reduce_divergence
from passlens.compiler.errors import CannotExecute
from passlens.compiler.limits import Limits, use_limits
from passlens.compiler.runtime.execution.cost_limits import require_affordable
from tests.compiler.snapshots import SUM, build_hlo, check_snapshots, trace_snapshots
from tests.support import WITHOUT_TF32, evaluate_module

MATRIX, VECTOR = "f32[131072,65536]", "f32[8589934592]"
ZERO = "zero = f32[] constant(0)"


def build_matrix_hlo(*lines):
    return build_hlo(*lines, type=MATRIX, others=SUM)


def build_masked_product(direction):
    return build_matrix_hlo(
        "rows = s32[131072,65536] iota(), iota_dimension=0",
        "columns = s32[131072,65536] iota(), iota_dimension=1",
        f"mask = pred[131072,65536] compare(rows, columns), direction={direction}",
        ZERO,
        "zeros = T broadcast(zero), dimensions={}",
        "masked = T select(mask, x, zeros)",
        "y = f32[131072,131072] dot(masked, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
    )


def build_joined_slices(split, resumed):
    return build_hlo(
        f"head = f32[{split}] slice(x), slice={{[0:{split}]}}",
        f"middle = f32[1] slice(x), slice={{[{resumed}:{resumed + 1}]}}",
        f"tail = f32[{2**33 - split - 1}] slice(x), slice={{[{split + 1}:{2**33}]}}",
        "y = T concatenate(head, middle, tail), dimensions={0}",
        type=VECTOR,
    )


def build_update(row):
    return build_matrix_hlo(
        "u = f32[1,2] parameter(1)",
        f"row = s32[] constant({row})",
        "column = s32[] constant(54321)",
        "y = T dynamic-update-slice(x, u, row, column)",
    )


def build_widened_positions(dtype):
    return build_hlo(
        f"positions = {dtype}[8589934592] iota(), iota_dimension=0", "y = T convert(positions)", type=VECTOR
    )


def build_chained_products(first, second):
    return build_hlo(
        "v = T parameter(1)",
        "w = T parameter(2)",
        f"{first}, lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
        f"y = T dot({second}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
        type="f32[65536,65536]",
    )


def build_capacity_mask(direction):
    """The count of earlier positive elements in a column reaches the capacity only after many terms."""
    return build_hlo(
        ZERO,
        "zeros = T broadcast(zero), dimensions={}",
        "positive = pred[131072,65536] compare(x, zeros), direction=GT",
        "ones = s32[131072,65536] convert(positive)",
        "none = s32[] constant(0)",
        "counts = s32[65536] reduce(ones, none), dimensions={0}, to_apply=count",
        "capacity = s32[] constant(5000)",
        "capacities = s32[65536] broadcast(capacity), dimensions={}",
        f"y = pred[65536] compare(counts, capacities), direction={direction}",
        type=MATRIX,
        others=SUM.replace("sum", "count").replace("f32", "s32"),
    )


def build_corner_mask(limit):
    """The mask changes only where the last rows meet the last columns, which no line through the interior crosses."""
    return build_matrix_hlo(
        "rows = s32[131072,65536] iota(), iota_dimension=0",
        "columns = s32[131072,65536] iota(), iota_dimension=1",
        "sums = s32[131072,65536] add(rows, columns)",
        f"limit = s32[] constant({limit})",
        "limits = s32[131072,65536] broadcast(limit), dimensions={}",
        "y = pred[131072,65536] compare(sums, limits), direction=EQ",
    )


TOTAL = build_matrix_hlo(ZERO, "y = f32[] reduce(x, zero), dimensions={0,1}, to_apply=sum")
EQUAL_PAIRS = {
    "joined slices": (build_hlo("y = T copy(x)", type=VECTOR), build_joined_slices(5_000_000_001, 5_000_000_001)),
    "tree reduction": (
        TOTAL,
        build_matrix_hlo(
            ZERO,
            "tiles = f32[1024,8388608] reshape(x)",
            "partial = f32[8388608] reduce(tiles, zero), dimensions={0}, to_apply=sum",
            "y = f32[] reduce(partial, zero), dimensions={0}, to_apply=sum",
        ),
    ),
    "split contraction": (
        build_matrix_hlo("y = f32[131072,131072] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}"),
        build_matrix_hlo(
            ZERO,
            "parts = f32[131072,4,16384] reshape(x)",
            "products = f32[4,131072,131072] dot(parts, parts), lhs_batch_dims={1}, rhs_batch_dims={1}, "
            "lhs_contracting_dims={2}, rhs_contracting_dims={2}",
            "y = f32[131072,131072] reduce(products, zero), dimensions={0}, to_apply=sum",
        ),
    ),
    "reassociated products": (
        build_chained_products("left = T dot(x, v)", "left, w"),
        build_chained_products("right = T dot(v, w)", "x, right"),
    ),
}
FAULTS = {
    "mask diagonal": (build_masked_product("GE"), build_masked_product("GT"), "mask"),
    "one element between slices": (EQUAL_PAIRS["joined slices"][0], build_joined_slices(5_000_000_001, 7), "y"),
    "two updated elements": (build_update(77777), build_update(77778), "row"),
    "32-bit positions": (build_widened_positions("s64"), build_widened_positions("u32"), "y"),
    "operand order in a chain": (
        build_chained_products("left = T dot(x, v)", "left, w"),
        build_chained_products("left = T dot(v, x)", "left, w"),
        "left",
    ),
    "limit of a long count": (build_capacity_mask("LT"), build_capacity_mask("LE"), "y"),
    "mask near a corner": (build_corner_mask(196604), build_corner_mask(196603), "limit"),
    "negated total": (
        TOTAL,
        TOTAL.replace("ROOT y = f32[] reduce(x,", f"n = {MATRIX} negate(x)\n ROOT y = f32[] reduce(n,"),
        "n",
    ),
}


@pytest.mark.parametrize("name", EQUAL_PAIRS)
def test_equal_snapshots_agree_on_samples(name):
    report = check_snapshots(*EQUAL_PAIRS[name])
    assert (report["verdict"], report["steps"][1]["method"]) == ("agrees", "sampled")
    assert "does not show end-to-end drift, nor a fault that is confined to a few elements" in report["reason"]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_in_little_memory(name):
    *texts, culprit = FAULTS[name]
    tracemalloc.start()
    try:
        finding, peak_bytes = check_snapshots(*texts)["first_divergence"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (finding["instruction"], finding["region_only"]) == (culprit, True)
    assert peak_bytes < 500e6


def test_finding_has_true_index_and_sampled_elements():
    finding = check_snapshots(*FAULTS["one element between slices"][:2])["first_divergence"]
    assert finding["element"] == [5_000_000_001]
    first, *others = finding["samples"]
    assert first == {key: finding[key] for key in ("instruction", "element", "before", "after")}
    assert others and all(sample["before"] == sample["after"] for sample in others)


def test_rewrite_that_needs_a_fact_about_producers_agrees():
    lines = "square = T multiply(x, x)", "shifted = T exponential(square)"
    before, after = build_matrix_hlo(*lines, "y = T abs(shifted)"), build_matrix_hlo(*lines, "y = T copy(shifted)")
    assert check_snapshots(before, after)["verdict"] == "agrees"


@pytest.mark.parametrize(("new_numbers", "verdict"), [("0,1", "agrees"), ("1,0", "diverges")])
def test_scatter_with_too_many_windows_to_read(new_numbers, verdict):
    def build_scatter(order, numbers):
        return build_matrix_hlo(
            "indices = s32[100000000,2] parameter(1)",
            "updates = f32[100000000] parameter(2)",
            f"ordered = s32[100000000,2] {order}",
            f"y = T scatter(x, ordered, updates), update_window_dims={{}}, inserted_window_dims={{0,1}}, "
            f"scatter_dims_to_operand_dims={{{numbers}}}, index_vector_dim=1, to_apply=sum",
        )

    before = build_scatter("copy(indices)", "0,1")
    after = build_scatter("reverse(indices), dimensions={}", new_numbers)
    assert check_snapshots(before, after)["verdict"] == verdict


@pytest.mark.parametrize(("lower", "verdict"), [("true", "agrees"), ("false", "unchecked")])
def test_large_operation_without_element_rule_is_compared_by_its_operands(lower, verdict):
    before = build_hlo("y = T cholesky(x), lower=true", type="f32[65536,65536]")
    lines = "flat = f32[4294967296] reshape(x)", "square = T reshape(flat)", f"y = T cholesky(square), lower={lower}"
    assert check_snapshots(before, build_hlo(*lines, type="f32[65536,65536]"))["verdict"] == verdict


def test_reproducer_has_small_shapes():
    tracer = trace_snapshots(*FAULTS["mask diagonal"][:2])
    reduction = reduce_divergence(tracer)
    assert sum(x.size for x in reduction.inputs) <= 1024
    (before,), (after,) = (evaluate_module(module, *reduction.inputs) for module in reduction[:2])
    assert (before != after).any()


def test_reproducer_keeps_the_size_that_its_fault_needs():
    tracer = trace_snapshots(*FAULTS["32-bit positions"][:2])
    reduction = reduce_divergence(tracer)
    assert reduction.after.entries[0].body.result_types[0].size > 2**32
    assert "inputs.npz" not in build_reproducer_files(tracer.build_report(), reduction)


def test_memory_limit_counts_all_live_arrays():
    lines = [f"y{index} = T add(x, x)" for index in range(400)]
    names = ", ".join(f"y{index}" for index in range(400))
    many_live = build_hlo(*lines, f"all = ({', '.join(['f32[1000000]'] * 400)}) tuple({names})", type="f32[1000000]")
    with use_limits(Limits(max_memory=8 * 10**9)):
        require_affordable(parse_module(build_hlo(*lines, type="f32[1000000]")), WITHOUT_TF32)
        with pytest.raises(CannotExecute, match="401,000,000 live elements"):
            require_affordable(parse_module(many_live), WITHOUT_TF32)


SQUARE = "f32[65536,65536]"
PRODUCT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def list_layers(name, source, count=12):
    sources = [source, *(f"{name}{index}" for index in range(count - 1))]
    return [
        line
        for index, operand in enumerate(sources)
        for line in (f"{name}{index}_ = T dot({operand}, x), {PRODUCT}", f"{name}{index} = T tanh({name}{index}_)")
    ]


def test_recomputed_layers_that_merge_with_the_first_agree():
    def build_layers(first, second):
        lines = ["n = T negate(x)", f"p = T {first}", f"q = T {second}", *list_layers("a", "p"), *list_layers("b", "q")]
        return build_hlo(*lines, "s = T sine(a11)", "c = T cosine(b11)", "y = T add(s, c)", type=SQUARE)

    for operations in (("copy(x)", "negate(n)"), ("negate(n)", "copy(x)")):
        before, after = build_layers(*operations), build_layers("copy(x)", "copy(x)")
        assert check_snapshots(before, after)["verdict"] == "agrees"
        assert check_snapshots(before.replace("negate(n)", "abs(n)"), after)["verdict"] == "diverges"


@pytest.mark.parametrize(("trip_count", "is_equal"), [(1, True), (2, False)])
def test_loop_of_one_iteration_equals_its_body(trip_count, is_equal):
    state = f"(s32[], {SQUARE})"
    start = f"s = {state} parameter(0)\n i = s32[] get-tuple-element(s), index=0\n"
    functions = (
        f"condition {{\n {start} n = s32[] constant({trip_count})\n ROOT c = pred[] compare(i, n), direction=LT\n}}\n"
        f"body {{\n {start} v = {SQUARE} get-tuple-element(s), index=1\n one = s32[] constant(1)\n"
        f" j = s32[] add(i, one)\n w = {SQUARE} sine(v)\n ROOT t = {state} tuple(j, w)\n}}\n"
    )
    lines = "first = s32[] constant(0)", f"initial = {state} tuple(first, x)"
    lines += f"loop = {state} while(initial), condition=condition, body=body", "y = T get-tuple-element(loop), index=1"
    report = check_snapshots(build_hlo(*lines, type=SQUARE, others=functions), build_hlo("y = T sine(x)", type=SQUARE))
    expected = ("agrees", "structural") if is_equal else ("diverges", "sampled")
    assert (report["verdict"], report["steps"][1]["method"]) == expected


def test_edit_that_makes_an_instruction_equal_to_another_diverges():
    def build_halves(start):
        return build_hlo(
            f"a = f32[32768,65536] slice(x), slice={{[{start}:{start + 32768}], [0:65536]}}",
            "b = f32[32768,65536] slice(x), slice={[32768:65536], [0:65536]}",
            "s = f32[32768,65536] sine(a)",
            "p0 = T concatenate(s, b), dimensions={0}",
            *list_layers("c", "p0", 30),
            "y = T copy(c29)",
            type=SQUARE,
        )

    assert check_snapshots(build_halves(0), build_halves(32768))["first_divergence"]["instruction"] in ("a", "s")
