"""Builds and traces handwritten snapshots."""

import numpy as np

from passlens.compiler.asm import parse_module
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.importers.matching import attach_lineage
from passlens.compiler.trace.snapshot import Snapshot, Source
from tests.support import WITHOUT_TF32

SUM = "sum {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT c = f32[] add(a, b)\n}\n"
LOOP = """HloModule decay
more {
  s = (s32[], f32[4]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(5)
  ROOT going = pred[] compare(i, n), direction=LT
}
shrink {
  v = f32[4] parameter(0)
  ROOT bent = f32[4] tanh(v), metadata={source_file="model.py" source_line=7}
}
turn {
  t = (s32[], f32[4]) parameter(0)
  j = s32[] get-tuple-element(t), index=0
  one = s32[] constant(1)
  next = s32[] add(j, one)
  h = f32[4] get-tuple-element(t), index=1
  fused = f32[4] fusion(h), kind=kLoop, calls=shrink
  ROOT state = (s32[], f32[4]) tuple(next, fused)
}
ENTRY main {
  x = f32[4] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], f32[4]) tuple(zero, x)
  loop = (s32[], f32[4]) while(start), condition=more, body=turn
  ROOT y = f32[4] get-tuple-element(loop), index=1
}
"""


def build_hlo(*lines, type="f32[64]", others=""):
    """Return an HLO module whose root is the last of `lines`. `T` stands for `type`, the type of parameter `x`."""
    *body, root = (line.replace("T ", f"{type} ") for line in ("x = T parameter(0)", *lines))
    return f"HloModule m\n{others}ENTRY main {{\n" + "".join(f"  {line}\n" for line in body) + f"  ROOT {root}\n}}\n"


def build_scaled_hlo(factor, *rest, type="f32[64]"):
    scale = f"c = {type.partition('[')[0]}[] constant({factor})", "cs = T broadcast(c), dimensions={}"
    return build_hlo(*scale, "scaled = T multiply(x, cs)", *rest, type=type)


def write_fma_case(directory):
    """Write a module, its inputs, and observed outputs that are NaN because `gap` was contracted; return the paths."""
    paths = [directory / name for name in ("module.hlo", "inputs.npz", "observed.npz")]
    lines = "w = T parameter(1)", "p = T multiply(x, x)", "gap = T subtract(p, w)", "y = T sqrt(gap)"
    paths[0].write_text(build_hlo(*lines, type="f32[2]"))
    x = np.float32([0.1, 2])
    np.savez(paths[1], x, x * x)
    np.savez(paths[2], np.float32([np.nan, 0]))
    return paths


def trace_snapshots(*texts, inputs=None, observed=None, platform=WITHOUT_TF32):
    """Trace `texts` as passes pass0, pass1, ... and return the tracer. None represents an unreadable file."""
    snapshots = [
        Snapshot(f"pass{index}", text and parse_module(text), problem=None if text else "its file is truncated")
        for index, text in enumerate(texts)
    ]
    inputs, observed = (arrays and [np.asarray(x) for x in arrays] for arrays in (inputs, observed))
    tracer = Tracer(Source("m", len(texts), lambda: attach_lineage(snapshots), inputs, observed), platform)
    list(tracer.run())
    return tracer


def check_snapshots(*texts, **options):
    return trace_snapshots(*texts, **options).build_report().to_dict()
