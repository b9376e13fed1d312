"""Side effects, random draws, and calls whose code is unknown."""

import jax
import pytest
from jax import lax

from tests.compiler.snapshots import LOOP, SUM, build_hlo, build_scaled_hlo, check_snapshots

TOKEN = "t = token[] after-all()"
PRINT = 'custom_call_target="xla_python_cpu_callback", custom_call_has_side_effect=true'
KERNEL = 'custom_call_target="my_kernel", backend_config="block=8"'
BOUNDS = "low = f32[] constant(0)", "high = f32[] constant(1)"
DRAW = "T rng(low, high), distribution=rng_uniform"


def drop_line(text, name):
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(f"  {name} = "))


@pytest.mark.parametrize("effect", ["token[] outfeed(e, t), outfeed_shape=T ", f"() custom-call(e), {PRINT}"])
def test_effect_must_keep_its_count_and_operands(effect):
    before = build_hlo(TOKEN, "e = T sine(x)", f"first = {effect}", f"second = {effect}", "y = T negate(x)")
    assert "occurs 1 times, not 2" in check_snapshots(before, drop_line(before, "second"))["reason"]
    report = check_snapshots(before, before.replace("sine", "tanh"))
    assert report["first_divergence"]["instruction"] == "e" and "an operand of" in report["reason"]
    same = before.replace(
        "  e = f32[64] sine(x)", "  n = f32[64] negate(x)\n  s = f32[64] sine(n)\n  e = f32[64] negate(s)"
    )
    assert check_snapshots(before, same)["verdict"] == "agrees"


def test_effect_in_loop_is_checked():
    before = LOOP.replace("  ROOT state", f"  shown = () custom-call(h), {PRINT}\n  ROOT state")
    assert "occurs 0 times, not 5" in check_snapshots(before, LOOP)["reason"]
    assert check_snapshots(before, before.replace("custom-call(h)", "custom-call(fused)"))["verdict"] == "diverges"


def test_independent_effects_may_be_reordered():
    effects = [f"first = () custom-call(x), {PRINT}", f"second = () custom-call(y), {PRINT}"]
    before, after = (build_hlo("y = T sine(x)", *order, "z = T negate(y)") for order in (effects, effects[::-1]))
    assert check_snapshots(before, after)["steps"][1]["method"] == "structural"


def test_random_draws_may_be_reordered_but_not_merged_or_changed():
    draws = [f"a = {DRAW}", f"b = {DRAW}"]
    before, swapped = (build_hlo(*BOUNDS, *order, "y = T subtract(a, b)") for order in (draws, draws[::-1]))
    assert check_snapshots(before, swapped)["steps"][1]["method"] == "structural"
    assert check_snapshots(before, drop_line(before, "b").replace("(a, b)", "(a, a)"))["verdict"] == "diverges"
    assert check_snapshots(before, before.replace("constant(1)", "constant(2)"))["verdict"] == "diverges"


def build_kernel_call(factor, *rest):
    return build_scaled_hlo(factor, f"k = T custom-call(scaled), {KERNEL}", *rest or ["y = T tanh(k)"])


def test_unknown_call_blocks_nothing_around_it():
    before = build_kernel_call(3).replace("multiply", "divide")
    report = check_snapshots(before, build_kernel_call(0.333333343))
    assert (report["verdict"], report["assumed_calls"]) == ("agrees", ["my_kernel"]) and "my_kernel" in report["reason"]
    for after, culprit in ((before.replace("constant(3)", "constant(4)"), "c"), (before.replace("tanh", "sine"), "y")):
        finding = check_snapshots(before, after)["first_divergence"]
        assert (finding["instruction"], finding["region_only"]) == (culprit, False)


def test_unknown_calls_may_be_merged_only_if_their_operands_are_equal():
    for operand, verdict in (("scaled", "agrees"), ("x", "diverges")):
        before = build_kernel_call(2, f"other = T custom-call({operand}), {KERNEL}", "y = T add(k, other)")
        assert check_snapshots(before, build_kernel_call(2, "y = T add(k, k)"))["verdict"] == verdict


def test_changed_unknown_call_leaves_only_its_region_unchecked():
    before = build_kernel_call(2)
    changed = before.replace("block=8", "block=16")
    steps = check_snapshots(before, changed, changed.replace("tanh", "sine"))["steps"]
    assert [(step["check"], step["unchecked_kind"]) for step in steps[1:]] == [
        ("unchecked", "changed-call"),
        ("diverges", None),
    ]
    assert (steps[1]["regions_checked"], steps[1]["regions_total"]) == (0, 1)


def test_module_that_prints_and_is_lowered_to_llvm_agrees():
    before = """func.func private @printMemrefF32(memref<*xf32>)
    func.func @main(%x: memref<2xf32>) {
      %view = memref.cast %x : memref<2xf32> to memref<*xf32>
      call @printMemrefF32(%view) : (memref<*xf32>) -> ()
      return
    }"""
    after = before.replace("func.func private", "llvm.func").replace("call", "llvm.call")
    report = check_snapshots(*(f"module {{\n{text}\n}}" for text in (before, after)))
    assert [step["check"] for step in report["steps"]] == ["agrees", "agrees"]


def test_regrouped_prints_do_not_drift():
    prints = "vector.print %x : f32", "vector.print %y : f32"
    before, after = (
        f"func.func @main(%x: f32, %y: f32) {{\n%true = arith.constant true\n{body}\nreturn\n}}"
        for body in ("\n".join(prints), f"scf.if %true {{\n{'\n'.join(prints)}\n}}")
    )
    assert [step["check"] for step in check_snapshots(before, after)["steps"]] == ["agrees", "agrees"]


@pytest.mark.parametrize("effect", ["outfeed({}, {}), outfeed_shape=f32[4]", f"custom-call({{}}, {{}}), {PRINT}"])
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_effects_keep_order_of_their_tokens(effect, is_in_loop):
    def build_chain(first, second):
        lines = f"o = token[] {effect.format(first, 'k')}", f"p = token[] {effect.format(second, 'o')}"
        if not is_in_loop:
            return build_hlo("k = token[] after-all()", "h = T sine(x)", "fused = T tanh(h)", *lines, type="f32[4]")
        chain = "".join(f"  {line}\n" for line in ("k = token[] get-tuple-element(t), index=2", *lines))
        text = LOOP.replace("  ROOT state", f"{chain}  ROOT state").replace("f32[4])", "f32[4], token[])")
        text = text.replace("  start =", "  initial = token[] after-all()\n  start =")
        return text.replace("(next, fused)", "(next, fused, p)").replace("(zero, x)", "(zero, x, initial)")

    before = build_chain("h", "fused")
    assert "occurs in another order" in check_snapshots(before, build_chain("fused", "h"))["reason"]
    assert "an operand of" in check_snapshots(before, build_chain("h", "h"))["reason"]


def test_successive_infeeds_give_different_values():
    lines = [
        line
        for name, token in (("a", "t"), ("b", "a_token"))
        for line in (
            f"{name}_pair = (T , token[]) infeed({token})",
            f"{name} = T get-tuple-element({name}_pair), index=0",
            f"{name}_token = token[] get-tuple-element({name}_pair), index=1",
        )
    ]
    before = build_hlo(TOKEN, *lines, "y = T subtract(a, b)")
    assert check_snapshots(before, before.replace("(a, b)", "(b, a)"))["verdict"] == "diverges"


def test_each_execution_of_a_random_draw_is_distinct():
    function = "draw {\n" + "".join(f"  {line}\n" for line in BOUNDS) + f"  ROOT r = f32[64] {DRAW[2:]}\n}}\n"
    calls = [f"{name} = T call(), to_apply=draw" for name in "ab"]
    before, swapped = (build_hlo(*order, "y = T subtract(a, b)", others=function) for order in (calls, calls[::-1]))
    inlined = build_hlo(*BOUNDS, f"a = {DRAW}", f"b = {DRAW}", "y = T subtract(a, b)")
    assert check_snapshots(before, swapped, before, inlined)["verdict"] == "agrees"
    merged = drop_line(before, "b").replace("(a, b)", "(a, a)")
    assert check_snapshots(before, merged)["verdict"] == check_snapshots(merged, before)["verdict"] == "diverges"


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_expansion_of_draws_by_xla_agrees_if_it_has_their_distribution(dtype, tmp_path):
    def add_draw(_, x):
        return x + lax.rng_uniform(x.dtype.type(0), x.dtype.type(9), x.shape)

    lowered = jax.jit(lambda x: add_draw(0, lax.fori_loop(0, 3, add_draw, x))).lower(jax.ShapeDtypeStruct((64,), dtype))
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": ".*"})
    paths = sorted(tmp_path.glob("*.before_*.txt"))
    index = next(index for index, path in enumerate(paths) if "after_rng-expander" in path.name)
    before, after = (path.read_text() for path in paths[index - 1 : index + 1])
    assert check_snapshots(before, after)["verdict"] == "agrees"
    for wrong in (after.replace(" subtract(", " add("), after.replace(" xor(", " and(")):
        assert check_snapshots(before, wrong)["steps"][1]["unchecked_kind"] == "changed-call"


def build_loop_with_outfeeds(is_loop_first):
    text = LOOP.replace("f32[4])", "f32[4], token[])").replace("(next, fused)", "(next, fused, o)")
    inner = "k = token[] get-tuple-element(t), index=2\n  o = token[] outfeed(h, k), outfeed_shape=f32[4]"
    outer = f"e = token[] outfeed(x, {'last' if is_loop_first else 'first'}), outfeed_shape=f32[4]\n"
    text = text.replace("ROOT state", f"{inner}\n  ROOT state")
    text = text.replace("start =", f"first = token[] after-all()\n{outer * (not is_loop_first)}  start =")
    text = text.replace("ROOT y", f"last = token[] get-tuple-element(loop), index=2\n{outer * is_loop_first}ROOT y")
    return text.replace("(zero, x)", f"(zero, x, {'first' if is_loop_first else 'e'})")


def test_effect_may_not_move_across_a_loop_with_effects():
    loop_first, loop_last = build_loop_with_outfeeds(True), build_loop_with_outfeeds(False)
    assert "e now occur before those of loop" in check_snapshots(loop_first, loop_last)["reason"]
    assert "loop now occur before those of e" in check_snapshots(loop_last, loop_first)["reason"]


@pytest.mark.parametrize(("dtype", "verdict"), [("f32", "agrees"), ("bf16", "unchecked")])
def test_unknown_call_in_a_restructured_loop_must_keep_its_dtypes(dtype, verdict):
    call = f"e = f32[4] convert(h)\n  fused = f32[4] custom-call(e), {KERNEL}"
    before = LOOP.replace("fused = f32[4] fusion(h), kind=kLoop, calls=shrink", call)
    after = before.replace("f32[4])", "f32[4], u8[])").replace("e = f32", f"e = {dtype}")
    after = after.replace("ROOT state", "flag = u8[] convert(j)\n  ROOT state").replace("fused)", "fused, flag)")
    after = after.replace("start =", "first = u8[] constant(0)\n  start =").replace("(zero, x)", "(zero, x, first)")
    assert check_snapshots(before, after)["verdict"] == verdict


def test_fault_in_an_unchecked_snapshot_is_no_instability():
    before = build_scaled_hlo(2, "y = T tanh(scaled)")
    faulty = before.replace("tanh", "cosine")
    unknown = faulty.replace("  ROOT", "  u = f32[] frobnicate(c)\n  ROOT")
    assert check_snapshots(before, unknown, faulty)["verdict"] == "diverges"


def test_random_draw_may_not_leave_its_loop():
    draw = "".join(f"  {line}\n" for line in (*BOUNDS, f"r = f32[4] {DRAW[2:]}"))
    loop = LOOP.replace("fusion(h), kind=kLoop, calls=shrink", "add(h, r)")
    before = loop.replace("  fused =", f"{draw}  fused =")
    after = loop.replace("f32[4])", "f32[4], f32[4])").replace("  start =", f"{draw.replace('r =', 'q =')}  start =")
    after = after.replace("  fused =", "  r = f32[4] get-tuple-element(t), index=2\n  fused =")
    after = after.replace("(next, fused)", "(next, fused, r)").replace("(zero, x)", "(zero, x, q)")
    assert check_snapshots(before, after)["verdict"] == "diverges"


@pytest.mark.parametrize(("old", "new"), [("1,28", "12,8"), ("(a, b)", "(b, a)")])
def test_unknown_call_is_identified_by_its_whole_configuration_and_computations(old, new):
    call = 'y = T custom-call(x), custom_call_target="k", backend_config="tile=1,28", called_computations={sum}'
    before = build_hlo(call, others=SUM.replace("add", "subtract"))
    assert check_snapshots(before, before.replace(old, new))["steps"][1]["unchecked_kind"] == "changed-call"


@pytest.mark.parametrize("effect", ["", ", custom_call_has_side_effect=true"])
def test_unknown_call_with_another_operand_dtype_or_layout_constraint_is_unchecked(effect):
    def build_call(dtype="f32", layout="1,0"):
        call = f"y = T custom-call(e), {KERNEL}, operand_layout_constraints={{{dtype}[4,4]{{{layout}}}}}{effect}"
        return build_hlo(f"e = {dtype}[4,4] convert(x)", call, type="f32[4,4]")

    assert check_snapshots(build_call(), build_call(layout="1,0:S(1)"))["verdict"] == "agrees"
    for after in (build_call(dtype="bf16"), build_call(layout="0,1")):
        assert check_snapshots(build_call(), after)["steps"][1]["unchecked_kind"] == "changed-call"


def test_merged_or_changed_read_of_random_state_is_unchecked():
    reads = [f"{name} = T rng-get-and-update-state(), delta=8" for name in "ab"]
    before, swapped = (
        build_hlo(*order, "d = T subtract(a, b)", "y = T add(d, b)", type="u64[2]") for order in (reads, reads[::-1])
    )
    rewritten = before.replace("subtract(a, b)", "add(a, n)").replace("  d =", "  n = u64[2] negate(b)\n  d =")
    assert check_snapshots(before, swapped, rewritten)["verdict"] == "agrees"
    merged = drop_line(before, "b").replace(", b)", ", a)")
    edits = ("(d, b)", "(d, a)"), ("(a, b)", "(b, a)"), ("delta=8", "delta=4")
    for after in (merged, *(before.replace(old, new, 1) for old, new in edits)):
        assert check_snapshots(before, after)["steps"][1]["unchecked_kind"] == "changed-call"


@pytest.mark.parametrize(("old", "new"), [("outfeed(x, joined)", "outfeed(x, t)"), ("all(a, b)", "all(a)")])
def test_dropped_token_dependency_diverges_and_added_one_agrees(old, new):
    def build_outfeed(name, operands):
        return f"{name} = token[] outfeed({operands}), outfeed_shape=T "

    first = TOKEN, "e = T sine(x)", "f = T cosine(x)", build_outfeed("a", "e, t"), build_outfeed("b", "f, t")
    ordered = build_hlo(*first, "joined = token[] after-all(a, b)", build_outfeed("c", "x, joined"), "y = T negate(x)")
    assert "side effect of c occurs in another order" in check_snapshots(ordered, ordered.replace(old, new))["reason"]
    assert check_snapshots(ordered.replace(old, new), ordered)["verdict"] == "agrees"


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("outfeed(x, last)", "outfeed(x, first)", "of loop before those of e"),
        ("(next, fused, o)", "(next, fused, k)", "successive iterations of loop"),
    ],
)
def test_dropped_token_dependency_of_a_loop_is_unchecked(old, new, note):
    before = build_loop_with_outfeeds(True)
    report = check_snapshots(before, before.replace(old, new))
    assert report["verdict"] == "unchecked"
    assert note in report["reason"]
