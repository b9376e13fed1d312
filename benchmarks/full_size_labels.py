"""Decides without the checker whether an edit of a full-size snapshot changes an output.

The same program is compiled at small sizes. The edit is repeated on the corresponding line after the same pass, and
that snapshot is executed whole, with and without it.
"""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.faults.injection import outputs_differ
from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import parse_module
from passlens.compiler.checker.legalize.legalizer import Legalizer
from passlens.compiler.checker.regions.cut_points import GraphMatch
from passlens.compiler.checker.regions.graph_builder import GraphBuilder
from passlens.compiler.errors import PasslensError
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.generator import generate_candidate_inputs
from passlens.compiler.runtime.interpreter.devices import Platform

type Label = Literal["fault", "harmless", "undecided"]
_INPUT_TRANSFORMS = (np.positive, lambda x: 16 * x, lambda x: np.sign(x) * (abs(x) > abs(x).mean()))
"""Ordinary floats, large ones that reach thresholds such as a clipped gradient's, and -1, 0 and 1 for ties."""
_TIMEOUT_SECONDS = 15
"""An edit can make a loop endless."""
_SIZES = re.compile(r"\[[\d,:]*\]|(channel_id|\w*sizes)=\S+|, backend_config=.*|/\*.*?\*/|(?<=\w)([.#]\d+|\.clone)+")


def list_snapshots(dump: Path) -> list[Path]:
    return sorted(dump.glob("*.[0-9][0-9][0-9][0-9].*.txt"))


def is_possible_fault(original: str, mutated: str) -> bool:
    """Return whether `mutated` verifies, and is not structurally equal to `original`, as after an edit of dead code."""
    builder = GraphBuilder()
    try:
        graphs = [builder.build_graph(parse_module(text)) for text in (original, mutated)]
    except PasslensError:
        return False
    return bool(GraphMatch(*graphs, {}, {}).equalities)


def _find_counterpart[T](item: T, large: list[T], small: list[T], get_key: Callable[[T], str]) -> T | None:
    """Return the member of `small` with the key of `item`, and its position among those of `large` with that key."""
    key = get_key(item)
    siblings, candidates = ([x for x in items if get_key(x) == key] for items in (large, small))
    return candidates[siblings.index(item)] if len(siblings) == len(candidates) else None


def _get_pipeline_position(file: Path) -> str:
    return file.name.split(".", 3)[3]


def _find_line(line: str, large: str, small: str) -> str | None:
    """Return the line of `small` that differs from `line` of `large` only in sizes and numeric suffixes."""
    sides = [text.splitlines() for text in (large, small)]
    name, key = line.partition(" = ")[0], _SIZES.sub("", line)
    namesakes = (x for x in sides[1] if x.startswith(f"{name} = ") and _SIZES.sub("", x) == key)
    return _find_counterpart(line, *sides, lambda x: _SIZES.sub("", x)) or next(namesakes, None)


def _raise_timeout(*_: object) -> None:
    raise TimeoutError


def label_edit(file: Path, line: str, edit: Callable[[str], str | None], small_dump: Path) -> Label:
    """Return the label of applying `edit` to `line` of the snapshot `file`, whose program `small_dump` is of too."""
    small_file = _find_counterpart(
        file, list_snapshots(file.parent), list_snapshots(small_dump), _get_pipeline_position
    )
    if not (small_file and (old := _find_line(line, file.read_text(), text := small_file.read_text()))):
        return "undecided"
    if (new := edit(old)) in (None, old):
        return "undecided"
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TIMEOUT_SECONDS)
    try:
        texts = text, text.replace(f"\n{old}\n", f"\n{new}\n", 1)
        modules = [Legalizer(None).legalize_module(parse_module(x)).module for x in texts]
        slots = get_input_slots(modules[0].entries)
        for seed, transform in enumerate(_INPUT_TRANSFORMS):
            arrays = next(generate_candidate_inputs(modules[0], slots, seed))
            inputs = [transform(x) if x.dtype.kind == "f" else x for x in arrays]
            before, after = (execute_module(module, Platform(), inputs, True) for module in modules)
            if before.missing or after.missing or not all(np.isfinite(x).all() for x in before.outputs):
                return "undecided"
            if outputs_differ(before.outputs, after.outputs, 1e-9):
                return "fault"
    except PasslensError, TimeoutError:
        return "undecided"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return "harmless" if is_possible_fault(*texts) else "undecided"
