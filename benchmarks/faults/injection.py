"""Injects a fault into a dump, and decides without the checker whether it is one."""

import multiprocessing
import random
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import parse_module
from passlens.compiler.errors import PasslensError
from passlens.compiler.importers.xla.file_names import group_by_module
from passlens.compiler.ir import Module
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.npz import bind_arrays
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.programs.xla import run_scheduled_hlo

from .dumps import Dump
from .kinds import Kind, Site

THRESHOLD = 1e-4
_XLA_TIMEOUT_SECONDS = 30
_DEFINITION = re.compile(r"^  (?:ROOT )?%([\w.\-]+) = .*$", re.MULTILINE)


class Fault(NamedTuple):
    files: dict[str, str]
    """The texts of the dump that the checker gets, by file name."""
    snapshot: str
    """The name of the first edited file."""
    old_line: str
    new_lines: str

    @property
    def instructions(self) -> list[str]:
        """The names of the instructions that the edit changed, added or deleted."""
        return _DEFINITION.findall(f"{self.old_line}\n{self.new_lines}")


@cache
def _read_snapshots(directory: Path) -> dict[str, str]:
    (module,) = group_by_module(path.name for path in directory.iterdir())
    return {file.path: (directory / file.path).read_text() for file in module.snapshots}


def outputs_differ(old: Sequence[Any], new: Sequence[Any], threshold: float = THRESHOLD) -> bool:
    """Return whether an integer changed, or a float by over `threshold` of the largest element of its array."""
    for before, after in zip(old, new):
        before, after, is_exact = np.asarray(before, float), np.asarray(after, float), before.dtype.kind in "biu"
        tolerance = 0 if is_exact else threshold * np.abs(before[np.isfinite(before)]).max(initial=0)
        if not np.allclose(before, after, rtol=0, atol=tolerance, equal_nan=True):
            return True
    return False


def _is_exposed(before: Module, after: Module, dump: Dump, kind: Kind) -> bool:
    """Return whether the inputs that came with the program show a difference, as `kind` requires."""
    exposures = []
    for arrays in dump.input_sets:
        named = {f"arr_{index}": np.asarray(array) for index, array in enumerate(arrays)}
        inputs = bind_arrays(named, get_input_slots(before.entries), "the inputs")
        old, new = (
            execute_module(x, Platform(), inputs, kind.evidence != "declared precision") for x in (before, after)
        )
        exposures.append(not (old.missing or new.missing) and outputs_differ(old.outputs, new.outputs))
        if exposures[-1]:
            break
    return any(exposures) and not (kind.evidence == "witness only" and exposures[0])


@cache
def _get_xla_worker() -> Any:
    """A miscompiled module can crash or hang its process."""
    return multiprocessing.get_context("spawn").Pool(1)


def _is_miscompiled(before: str, after: str, dump: Dump) -> bool:
    """Return whether XLA:CPU's back end gives different outputs for the final modules `before` and `after`."""
    runs = [_get_xla_worker().apply_async(run_scheduled_hlo, (x, *dump.input_sets[0])) for x in (before, after)]
    try:
        return outputs_differ(*(run.get(_XLA_TIMEOUT_SECONDS) for run in runs))
    except multiprocessing.TimeoutError:
        _get_xla_worker().terminate()
        _get_xla_worker.cache_clear()
    except RuntimeError:  # XLA rejected the module
        pass
    return False


def _choose_edit(text: str, module: Module, kind: Kind, rng: random.Random) -> tuple[str, str] | None:
    lines = {match[1]: match[0] for match in _DEFINITION.finditer(text)}
    sites = [Site(lines[op.name], op, region) for region in module.regions for op in region.ops if op.name in lines]
    edit = rng.choice(kind.edits)
    rng.shuffle(sites)
    return next(((site.line, new) for site in sites if (new := edit(site, rng)) not in (None, site.line)), None)


def inject_fault(dump: Dump, kind: Kind, rng: random.Random) -> Fault | None:
    """Return a fault of `kind` in a random snapshot of `dump`, or None if the edit is impossible or harmless.

    The fault comes with the snapshot before it or, if only XLA's back end shows it, with the whole dump.
    """
    texts = _read_snapshots(dump.directory)
    names = list(texts)
    steps = [step for step in range(1, len(names)) if texts[names[step]] != texts[names[step - 1]]]
    if kind.evidence == "xla":
        # An earlier edit would be compiled by passes that did not see it.
        steps = [step for step in steps if any(".after_copy-insertion." in name for name in names[: step + 1])]
    name = names[step := rng.choice(steps)]
    try:
        module = parse_module(texts[name])
        if not (edit := _choose_edit(texts[name], module, kind, rng)):
            return None
        old, new = (f"\n{line}\n" for line in edit)
        edited = {name: texts[name].replace(old, new if edit[1] else "\n", 1)}
        edited_module = parse_module(edited[name])
        if kind.evidence == "xla":
            files = texts | {later: texts[later].replace(old, new, 1) for later in names[step:]}
            is_kept = all(old in texts[later] for later in names[step:])
            is_fault = is_kept and _is_miscompiled(texts[names[-1]], files[names[-1]], dump)
        else:
            files = {names[step - 1]: texts[names[step - 1]], **edited}
            is_fault = kind.evidence == "construction" or _is_exposed(module, edited_module, dump, kind)
    except PasslensError:
        return None
    return Fault(files, name, *edit) if is_fault else None
