"""Helpers that generate small random HLO modules."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

sizes = st.integers(1, 4)
_STORAGE = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "f32": "f4", "f64": "f8", "c64": "c8", "s8": "i1", "s32": "i4"}


def format_list(numbers):
    return "{" + ",".join(map(str, numbers)) + "}"


class HloBuilder:
    """Builds the text of an entry computation, one instruction at a time."""

    def __init__(self, dtype="f32"):
        self.dtype, self.lines, self.shapes, self.types = dtype, [], {}, {}
        self.parameters = []

    def __repr__(self):
        return "\n".join(self.lines)

    def add_op(self, opcode, shape, *operands, dtype=None, **attrs):
        name, dtype = f"v{len(self.lines)}", dtype or self.dtype
        self.shapes[name], self.types[name] = tuple(shape), f"{dtype}[{','.join(map(str, shape))}]"
        rest = "".join(f", {key}={format_list(x) if isinstance(x, list | tuple) else x}" for key, x in attrs.items())
        self.lines.append(f"{name} = {self.types[name]} {opcode}({', '.join(map(str, operands))}){rest}")
        return name

    def add_parameter(self, shape, dtype=None):
        self.parameters.append((tuple(shape), dtype or self.dtype))
        return self.add_op("parameter", shape, len(self.parameters) - 1, dtype=dtype)

    def add_splat(self, value, shape):
        number = f"({value.real}, {value.imag})" if self.dtype == "c64" else value
        return self.add_op("broadcast", shape, self.add_op("constant", (), number), dimensions=())

    def add_elementwise(self, opcode, *operands):
        return self.add_op(opcode, self.shapes[operands[0]], *operands)

    def add_transpose(self, x, order):
        return self.add_op("transpose", [self.shapes[x][d] for d in order], x, dimensions=order)

    def format_combiner(self, opcode):
        scalar = f"{self.dtype}[]"
        body = f"a = {scalar} parameter(0)\n b = {scalar} parameter(1)\n ROOT c = {scalar} {opcode}(a, b)"
        return f"{opcode}_of_two {{\n {body}\n}}\n"

    def format_module(self, *results, before=""):
        root = f"ROOT all = ({', '.join(self.types[x] for x in results)}) tuple({', '.join(results)})"
        return before + "ENTRY main {\n  " + "\n  ".join([*self.lines, root]) + "\n}\n"

    def generate_edge_inputs(self, seed):
        """Return inputs for `seed`, half of whose elements are edge cases: zeros, infinities, NaN and the limits."""
        random, arrays = np.random.default_rng(seed), []
        for shape, dtype in self.parameters:
            storage = np.dtype(_STORAGE[dtype])
            if storage.kind == "i":
                limits = np.iinfo(storage)
                edges, ordinary = [0, -1, 1, limits.min, limits.max], random.integers(-9, 10, shape)
            else:
                limits = ml_dtypes.finfo(storage)
                edges = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
                ordinary = random.standard_normal(shape)
            values = np.where(
                random.random(shape) < 0.5, random.choice(np.array(edges, ordinary.dtype), shape), ordinary
            )
            arrays.append(values.astype(storage).astype("f4" if "16" in dtype else storage))
        return arrays
