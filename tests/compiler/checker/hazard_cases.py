"""Scheduled modules on f32[4,4] parameters `x` and `y`, each with an edit that XLA's back end miscompiles."""

from typing import NamedTuple

_COMPUTATIONS = {
    "update": """(p = M parameter(0); u = f32[1,4] parameter(1); k = s32[] constant(1)
        ROOT d = M dynamic-update-slice(p, u, k, k))""",
    "update_flat": """(p = M parameter(0); u = f32[1,4] parameter(1); k = s32[] constant(1)
        flat = f32[16] bitcast(p); row = f32[4] bitcast(u); ROOT d = f32[16] dynamic-update-slice(flat, row, k))""",
    "sum": "(a = f32[] parameter(0); b = f32[] parameter(1); ROOT c = f32[] add(a, b))",
    "accumulate": """(p = M parameter(0); u = f32[1,4] parameter(1); k = s32[1,1] constant({{2}})
        rows = f32[1,1,4] bitcast(u)
        ROOT d = M scatter(p, k, rows), update_window_dims={1,2}, inserted_window_dims={}, \
scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum)""",
    "first_row": "(p = M parameter(0); ROOT s = f32[1,4] slice(p), slice={[0:1], [0:4]})",
    "doubling": "(p = M parameter(0); ROOT s = M add(p, p))",
    "adding": "(p = M parameter(0); q = M parameter(1); ROOT s = M add(p, q))",
    "flipping": "(p = M parameter(0); ROOT s = M transpose(p), dimensions={1,0})",
    "centering": """(p = M parameter(0); zero = f32[] constant(0); cube = f32[4,4,4] broadcast(p), dimensions={0,1}
        sums = M reduce(cube, zero), dimensions={0}, to_apply=sum; ROOT s = M subtract(p, sums))""",
    "increment": "(p = s32[] parameter(0); one = s32[] constant(1); ROOT s = s32[] add(p, one))",
    "below": "(p = s32[] parameter(0); n = s32[] constant(3); ROOT s = pred[] compare(p, n), direction=LT)",
    "more": "(s = S parameter(0); i = s32[] get-tuple-element(s), index=0; ROOT m = pred[] fuse(below, i))",
}
STATE_TYPE = "(s32[], f32[4,4], f32[4,4])"
_STATE = """s = S parameter(0); i = s32[] get-tuple-element(s), index=0; a = M get-tuple-element(s), index=1
    b = M get-tuple-element(s), index=2; next = s32[] fuse(increment, i)"""
_LOOP = """zero = s32[] constant(0); start = s32[] copy(zero); cx = M copy(x); cy = M copy(y)
    t = S tuple(start, cx, cy); loop = S while(t), condition=more, body=step
    first = M get-tuple-element(loop), index=1; second = M get-tuple-element(loop), index=2
    r = M fuse(adding, first, second)"""
_CALL_STATE = """zero = s32[] constant(0); start = s32[] copy(zero); cx = M copy(x); again = M copy(x)
    t = S tuple(start, cx, again)"""
_ROW = "e = M fuse(doubling, x); u = f32[1,4] fuse(first_row, y); c = M copy(e)"


def _format_computation(name, lines):
    formatted = []
    for line in lines.replace("\n", ";").split(";"):
        head, is_fusion, arguments = line.strip().partition("fuse(")
        if is_fusion:
            callee, _, operands = arguments.partition(", ")
            callee_name = f"{callee}.{name}.{head.removeprefix('ROOT ').split()[0]}"
            yield from _format_computation(callee_name, _COMPUTATIONS[callee][1:-1])
            line = f"{head}fusion({operands}, kind=kLoop, calls={callee_name}"
        formatted.append(f"  {line.strip()}\n".replace("= M ", "= f32[4,4] ").replace("= S ", f"= {STATE_TYPE} "))
    yield f"{'ENTRY ' * (name == 'main')}{name} {{\n{''.join(formatted)}}}\n"


def build_scheduled_hlo(entry, header="", **computations):
    """Return a scheduled module. `;` separates lines, and `fuse(NAME, ...)` is a fusion of `_COMPUTATIONS[NAME]`."""
    *lines, root = f"x = M parameter(0); y = M parameter(1); {entry}".replace("\n", ";").split(";")
    shared = {
        name: _COMPUTATIONS[name][1:-1]
        for name, user in (("sum", "accumulate"), ("sum", "centering"), ("more", "while"))
        if user in entry + "".join(computations.values())
    }
    computations = shared | computations | {"main": ";".join([*lines, f"ROOT {root.strip()}"])}
    texts = [text for name, lines in computations.items() for text in _format_computation(name, lines)]
    return f"HloModule m, is_scheduled=true{header}\n\n" + "\n".join(texts)


def build_loop_hlo(body, entry=_LOOP):
    return build_scheduled_hlo(entry, step=f"{_STATE}; {body}")


class HazardCase(NamedTuple):
    before: str
    old: str
    new: str
    culprit: str
    message: str

    @property
    def after(self):
        assert self.old in self.before
        return self.before.replace(self.old, self.new)


_DOUBLING_BODY = "twice = M fuse(doubling, a); ROOT out = S tuple(next, twice, b)"
ANNOTATED_LOOP = build_loop_hlo(_DOUBLING_BODY).replace(
    "body=step", 'body=step, backend_config={"known_trip_count":{"n":"3"}}'
)
CASES = {
    "update": HazardCase(
        build_scheduled_hlo(f"{_ROW}; f = M fuse(update, c, u); r = M fuse(adding, f, e)"),
        "fusion(c, u)", "fusion(e, u)", "f", "f overwrites e in place, but r reads the old value afterwards",
    ),
    "scatter": HazardCase(
        build_scheduled_hlo(f"{_ROW}; f = M fuse(accumulate, c, u); r = M fuse(adding, f, e)"),
        "fusion(c, u)", "fusion(e, u)", "f", "f overwrites e in place",
    ),
    "bitcast-and-tuple": HazardCase(
        build_scheduled_hlo(
            f"""{_ROW}; t = (f32[4,4]) tuple(e); g = M get-tuple-element(t), index=0
            f = f32[16] fuse(update_flat, c, u); h = M bitcast(f); r = M fuse(adding, h, g)"""
        ),
        "fusion(c, u)", "fusion(e, u)", "f", "f overwrites e in place",
    ),
    "inside-a-branch": HazardCase(
        build_scheduled_hlo(
            f"{_ROW}; k = s32[] constant(0); f = M conditional(k, c, c), branch_computations={{taken, other}}; "
            "r = M fuse(adding, f, e)",
            taken="v = M parameter(0); w = f32[1,4] constant({{1,2,3,4}}); ROOT z = M fuse(update, v, w)",
            other="ROOT same = M parameter(0)",
        ),
        "conditional(k, c, c)", "conditional(k, e, e)", "f", "f overwrites e in place",
    ),
    "inside-a-call": HazardCase(
        build_scheduled_hlo(
            f"{_ROW}; f = M call(c, u), to_apply=callee; r = M fuse(adding, f, e)",
            callee="v = M parameter(0); w = f32[1,4] parameter(1); ROOT z = M fuse(update, v, w)",
        ),
        "call(c, u)", "call(e, u)", "f", "f overwrites e in place",
    ),
    "loop-input": HazardCase(
        build_loop_hlo(
            _DOUBLING_BODY, "e = M fuse(doubling, x); " + _LOOP.replace("copy(x)", "copy(e)").replace("second)", "e)")
        ),
        "tuple(start, cx,", "tuple(start, e,", "loop", "loop overwrites e with its loop state",
    ),
    "loop-state": HazardCase(
        build_loop_hlo(
            "old = M copy(a); twice = M fuse(doubling, a); total = M fuse(adding, old, b); "
            "ROOT out = S tuple(next, twice, total)"
        ),
        "fusion(old, b)", "fusion(a, b)", "twice", "but total reads the old value afterwards",
    ),
    "loop-swap": HazardCase(
        build_loop_hlo(
            "ca = M copy(a); cb = M copy(b); na = M fuse(doubling, cb); nb = M copy(ca); "
            "ROOT out = S tuple(next, na, nb)"
        ),
        "tuple(next, na, nb)", "tuple(next, na, a)", "out", "in the buffers of both",
    ),
    "loop-transpose": HazardCase(
        build_loop_hlo("old = M copy(a); flipped = M fuse(flipping, old); ROOT out = S tuple(next, flipped, b)")
        .replace("[4,4]", "[64,64]"),
        "fusion(old)", "fusion(a)", "flipped", "out of order",
    ),
    "loop-reduction": HazardCase(
        build_loop_hlo("old = M copy(a); centered = M fuse(centering, old); ROOT out = S tuple(next, centered, b)"),
        "fusion(old)", "fusion(a)", "centered", "out of order",
    ),
    "called-loop": HazardCase(
        build_scheduled_hlo(
            f"{_CALL_STATE}; called = S call(t), to_apply=outlined; r = M get-tuple-element(called), index=1",
            step=f"{_STATE}; na = M fuse(doubling, a); nb = M fuse(adding, b, na); ROOT out = S tuple(next, na, nb)",
            outlined="state = S parameter(0); ROOT loop = S while(state), condition=more, body=step",
        ),
        "tuple(start, cx, again)", "tuple(start, cx, cx)", "loop", "twice in one buffer",
    ),
    "donated": HazardCase(
        build_scheduled_hlo(
            "d = M fuse(doubling, x); e = M fuse(adding, x, y); r = (f32[4,4], f32[4,4]) tuple(d, e)",
            ", input_output_alias={ {1}: (0, {}, may-alias) }",
        ),
        "{ {1}:", "{ {0}:", "d", "as input_output_alias requires, but e reads the old value afterwards",
    ),
    "trip-count": HazardCase(ANNOTATED_LOOP, '"n":"3"', '"n":"2"', "loop", "ends it after 3 iterations"),
    "loop-layout": HazardCase(
        build_loop_hlo(_DOUBLING_BODY), "cx = f32[4,4] ", "cx = f32[4,4]{0,1} ", "loop", "in the layout {0,1}"
    ),
    "entry-layout": HazardCase(
        build_scheduled_hlo("r = M fuse(adding, x, y)", ", entry_computation_layout={(f32[4,4], f32[4,4])->f32[4,4]}"),
        "  y = f32[4,4] ", "  y = f32[4,4]{0,1} ", "y", "entry_computation_layout reads that buffer as {1,0}",
    ),
    "fusion-layout": HazardCase(
        build_scheduled_hlo("c = M copy(x); r = M fuse(adding, c, y)"),
        "  c = f32[4,4] ", "  c = f32[4,4]{0,1} ", "r", "c holds an array in the layout {0,1}",
    ),
}  # fmt: skip
