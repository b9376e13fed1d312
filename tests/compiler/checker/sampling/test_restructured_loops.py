"""Verdicts on large loops that a pass pipelined, peeled or unrolled."""

import pytest

from tests.compiler.snapshots import check_snapshots

LAYER_COUNT = 12
ROWS, WEIGHTS, STACK = "f32[8192,8192]", "f32[1,8192,8192]", f"f32[{LAYER_COUNT},8192,8192]"
CONSTANTS = ["zero = s32[] constant(0)", "one = s32[] constant(1)"]


def load_weights(name, stack, index):
    return [
        f"{name}_row = {WEIGHTS} dynamic-slice({stack}, {index}, zero, zero), dynamic_slice_sizes={{1,8192,8192}}",
        f"{name} = {ROWS} reshape({name}_row)",
    ]


def apply_layer(name, x, weights, function="tanh"):
    return [
        f"{name}_product = {ROWS} dot({x}, {weights}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
        f"{name} = {ROWS} {function}({name}_product)",
    ]


def build_loop(body, results, bound=LAYER_COUNT, prologue=(), initial=("zero", "x"), epilogue=None):
    """Return a loop over the states `i`, `v` and perhaps `prefetched`, whose body also reads `stack` and `j`."""
    names = ["stack", "i", "v", "prefetched"][: len(initial) + 1]
    types = [STACK, "s32[]", ROWS, ROWS][: len(names)]
    state = f"({', '.join(types)})"

    def unpack_state(source, prefix):
        return [f"{prefix}{x} = {types[n]} get-tuple-element({source}), index={n}" for n, x in enumerate(names)]

    condition = [f"s = {state} parameter(0)", *unpack_state("s", "tested_"), f"bound = s32[] constant({bound})"]
    condition += ["ROOT c = pred[] compare(tested_i, bound), direction=LT"]
    body = [f"t = {state} parameter(0)", *unpack_state("t", ""), *CONSTANTS, "j = s32[] add(i, one)", *body]
    body += [f"ROOT next = {state} tuple(stack, {', '.join(results)})"]
    entry = [f"x = {ROWS} parameter(0)", f"layers = {STACK} parameter(1)", *CONSTANTS, *prologue]
    entry += [f"initial = {state} tuple(layers, {', '.join(initial)})"]
    entry += [f"loop = {state} while(initial), condition=condition, body=body", *unpack_state("loop", "final_")]
    entry += [*(epilogue or [f"last = {ROWS} copy(final_v)"]), f"ROOT y = {ROWS} negate(last)"]
    functions = {"condition": condition, "body": body, "ENTRY main": entry}
    return "HloModule m\n" + "".join(f"{name} {{\n{'\n'.join(lines)}\n}}\n" for name, lines in functions.items())


LAYER = [*load_weights("w", "stack", "i"), *apply_layer("a", "v", "w")]


def build_pipelined(index="j", bound=LAYER_COUNT - 1, function="tanh"):
    return build_loop(
        [*load_weights("w", "stack", index), *apply_layer("a", "v", "prefetched")],
        ("j", "a", "w"),
        bound,
        load_weights("first", "layers", "zero"),
        ("zero", "x", "first"),
        apply_layer("last", "final_v", "final_prefetched", function),
    )


def build_unrolled(index="j"):
    second = [*load_weights("u", "stack", index), *apply_layer("b", "a", "u"), "k = s32[] add(j, one)"]
    return build_loop([*LAYER, *second], ("k", "b"))


def build_peeled(start="one"):
    prologue = [*load_weights("first", "layers", "zero"), *apply_layer("peeled", "x", "first")]
    return build_loop(LAYER, ("j", "a"), prologue=prologue, initial=(start, "peeled"))


@pytest.mark.parametrize("build_snapshot", [build_pipelined, build_unrolled, build_peeled])
def test_restructured_loop_is_structurally_equal(build_snapshot):
    report = check_snapshots(build_loop(LAYER, ("j", "a")), build_snapshot())
    assert (report["verdict"], report["steps"][1]["method"]) == ("agrees", "structural")


FAULTS = {
    "prefetch of the current layer": build_pipelined(index="i"),
    "last layer twice": build_pipelined(bound=LAYER_COUNT),
    "missing layer": build_pipelined(bound=LAYER_COUNT - 2),
    "other function in the epilogue": build_pipelined(function="sine"),
    "stale index in the second copy": build_unrolled(index="i"),
    "peeled iteration runs again": build_peeled(start="zero"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_in_restructured_loop_diverges(name):
    report = check_snapshots(build_loop(LAYER, ("j", "a")), FAULTS[name])
    assert report["verdict"] == "diverges", report["reason"]


def test_invariant_that_passes_through_inverse_bitcasts_is_no_new_state():
    casts = [f"flat = f32[{LAYER_COUNT},{8192 * 8192}] bitcast(stack)", f"restored = {STACK} bitcast(flat)"]
    after = build_loop([*casts, *LAYER], ("j", "a")).replace("tuple(stack,", "tuple(restored,")
    report = check_snapshots(build_loop(LAYER, ("j", "a")), after)
    assert (report["verdict"], report["steps"][1]["method"]) == ("agrees", "structural")
