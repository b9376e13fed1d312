"""The kinds of fault: how each edits one instruction, in which programs, and what shows that it is a fault."""

import random
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from passlens.compiler.ir import Op, Region, TensorType

from .line_edits import EDITS

INSERTED = "inserted"
"""The prefix of the names of the instructions that an edit adds."""


class Site(NamedTuple):
    """An instruction, with its line of text and its computation."""

    line: str
    op: Op
    region: Region

    def get_operand(self, index: int) -> Op:
        return self.region.by_name[self.op.operands[index]]

    def replace_operation(self, text: str) -> str:
        """Return the line with `text` in place of the opcode, operands and attributes."""
        return f"{self.line.partition(f' {self.op.kind}(')[0]} {text}"

    def wrap_operands(self, operations: dict[int, tuple[object, str]]) -> str:
        """Return the line after new ones, each of which applies an operation to an operand and takes its position.

        `operations` maps an operand's index to the new type and text, in which `$` is the operand.
        """
        operands, lines = [f"%{name}" for name in self.op.operands], []
        for index, (type, text) in operations.items():
            lines.append(f"  %{INSERTED}.{index} = {type} {text.replace('$', operands[index])}\n")
            operands[index] = f"%{INSERTED}.{index}"
        call = rf"(?<= {self.op.kind}\()[^()]*"
        return "".join(lines) + re.sub(call, ", ".join(operands), self.line, count=1)


type Edit = Callable[[Site, random.Random], str | None]


class Kind(NamedTuple):
    edits: Sequence[Edit]
    programs: Sequence[str] = ()
    """Empty for all programs."""
    evidence: Literal["any input", "witness only", "declared precision", "construction", "xla"] = "any input"


def _adapt_line_edit(name: str) -> Edit:
    return lambda site, rng: EDITS[name](site.line, rng)


def _get_scalar(op: Op) -> float | None:
    match = op.kind == "constant" and isinstance(op.type, TensorType) and not op.shape and op.dtype.kind != "bool"
    return float(op.attrs["value"].array) if match and op.dtype.kind != "complex" else None


def drop_limit(site: Site, rng: random.Random) -> str | None:
    """Replace `abs`, `maximum`, `minimum`, `clamp` or `select` by one of its operands."""
    candidates = {"abs": [0], "maximum": [0, 1], "minimum": [0, 1], "clamp": [1], "select": [1, 2]}.get(site.op.kind)
    return candidates and site.replace_operation(f"copy(%{site.op.operands[rng.choice(candidates)]})")


def drop_guard(site: Site, rng: random.Random) -> str | None:
    """Set an epsilon to 0, or make `is-finite` accept infinities."""
    if site.op.kind == "is-finite":
        return site.replace_operation(f"compare(%{site.op.operands[0]}, %{site.op.operands[0]}), direction=EQ")
    return site.replace_operation("constant(0)") if 0 < (_get_scalar(site.op) or 0) < 2e-5 else None


def move_threshold(site: Site, rng: random.Random) -> str | None:
    """Move an iteration number from 100 on by one."""
    value = _get_scalar(site.op) or 0
    is_late = 100 <= value < 1000 and site.op.dtype.is_integer
    return site.replace_operation(f"constant({int(value) + rng.choice([-1, 1])})") if is_late else None


def step_bfloat16(site: Site, rng: random.Random) -> str | None:
    """Replace a bf16 constant by the next larger or smaller one."""
    if not (value := _get_scalar(site.op)) or site.op.dtype.name != "bf16" or not np.isfinite(value):
        return None
    neighbor = np.nextafter(*np.array([value, rng.choice([-np.inf, np.inf])], ml_dtypes.bfloat16))
    return site.replace_operation(f"constant({float(neighbor):.4g})")


def drop_term(site: Site, rng: random.Random) -> str | None:
    """Leave the first or the last element out of a reduction."""
    if site.op.kind != "reduce" or len(site.op.operands) != 2 or not site.op.attrs["dimensions"]:
        return None
    type, axis, start = site.get_operand(0).tensor, rng.choice(site.op.attrs["dimensions"]), rng.randrange(2)
    bounds = [(start, start + size - 1) if index == axis else (0, size) for index, size in enumerate(type.shape)]
    text = f"slice($), slice={{{', '.join(f'[{low}:{high}]' for low, high in bounds)}}}"
    sliced = type.with_shape([high - low for low, high in bounds])
    return site.wrap_operands({0: (sliced, text)}) if type.shape[axis] > 2 else None


def route_through_float(site: Site, rng: random.Random) -> str | None:
    """Convert the first operand of an integer operation to f32 and back."""
    if site.op.kind not in ("add", "subtract", "multiply", "divide", "remainder") or not site.op.dtype.is_integer:
        return None
    widened = f"  %{INSERTED} = f32[{','.join(map(str, site.op.shape))}] convert(%{site.op.operands[0]})\n"
    return widened + site.wrap_operands({0: (site.op.type, f"convert(%{INSERTED})")})


def drop_rounding(site: Site, rng: random.Random) -> str | None:
    return site.replace_operation(f"copy(%{site.op.operands[0]})") if site.op.kind == "reduce-precision" else None


def reverse_ties(site: Site, rng: random.Random) -> str | None:
    """Reverse the operands of a stable sort."""
    if site.op.kind != "sort" or "is_stable=true" not in site.line:
        return None
    text = f"reverse($), {re.findall(r'dimensions={\d+}', site.line)[0]}"
    return site.wrap_operands({index: (site.get_operand(index).type, text) for index in range(len(site.op.operands))})


def change_effect(site: Site, rng: random.Random) -> str | None:
    """Delete a callback, or negate its last operand."""
    if "custom_call_has_side_effect=true" not in site.line:
        return None
    last = len(site.op.operands) - 1
    return rng.choice(["", site.wrap_operands({last: (site.get_operand(last).type, "negate($)")})])


def merge_draws(site: Site, rng: random.Random) -> str | None:
    """Replace a random draw by an earlier one, or change its range."""
    if site.op.kind != "rng":
        return None
    earlier = [op for op in site.region.ops[: site.region.ops.index(site.op)] if op.kind == "rng"]
    merged = [site.replace_operation(f"copy(%{op.name})") for op in earlier]
    return rng.choice([*merged, site.wrap_operands({1: (site.get_operand(1).type, "add($, $)")})])


def change_trip_count(site: Site, rng: random.Random) -> str | None:
    pattern = r'(?<="known_trip_count":\{"n":")\d+'
    return re.sub(pattern, lambda count: str(int(count[0]) + rng.choice([-1, 1])), site.line)


def remove_copy(site: Site, rng: random.Random) -> str | None:
    """Replace a copy that keeps the layout by a bitcast, which shares its operand's buffer."""
    is_plain = site.op.kind == "copy" and site.op.layout == site.get_operand(0).layout and site.op.shape
    return site.line.replace(" copy(", " bitcast(") if is_plain else None


_ARITHMETIC = [_adapt_line_edit(name) for name in ("constant", "comparison", "opcode", "operand order")]
KINDS = {
    **{name: Kind([_adapt_line_edit(name)]) for name in EDITS},
    "particular values": Kind([*_ARITHMETIC, drop_limit], ["token_loss", "robust_loss", "histogram"], "witness only"),
    "epsilon or guard": Kind([drop_guard], ["cosine_similarity", "guarded_update", "gated_block"]),
    "untaken branch": Kind(_ARITHMETIC, ["rescaled_step", "dispatch"], "witness only"),
    "late iteration": Kind([*_ARITHMETIC, move_threshold], ["warmup_schedule"], "witness only"),
    "chaotic loop": Kind([*_ARITHMETIC, move_threshold], ["coupled_maps"]),
    "bf16 constant": Kind([step_bfloat16]),
    "dropped term": Kind([drop_term], ["moments", "token_loss", "pooled_convolution"]),
    "integer via float": Kind([route_through_float], ["timestamps", "dropout"], "declared precision"),
    "reduce-precision": Kind([drop_rounding], ["fake_quantization"], "declared precision"),
    "sort with ties": Kind([reverse_ties], ["leaderboard"]),
    "effects": Kind([change_effect], ["logged_step"], "construction"),
    "random draws": Kind([merge_draws], ["jittered_points"], "construction"),
    "trip count": Kind([change_trip_count], ["ring_buffer", "leapfrog", "coupled_maps"], "xla"),
    "removed copy": Kind([remove_copy], ["ring_buffer", "leapfrog", "cache_update", "warmup_schedule"], "xla"),
}
