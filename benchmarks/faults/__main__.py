"""Measures how many injected faults are attributed to the right pass, and how many clean dumps raise a false alarm.

Usage: python -m benchmarks.faults [--dumps 300] [--faults-per-kind 25] [--seed 0] [--platforms cpu gpu]

`gpu` compiles for an H100 without one. It needs jax-cuda13-plugin, and CUDA_HOME must name a toolkit with ptxas.
docs/verdict.md gives the method.
"""

import argparse
import os
import random
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.runtime.interpreter.devices import Platform
from passlens.compiler.trace.report import Report
from tests.dumps import open_sources

from .dumps import Dump, generate_dump, list_variants
from .injection import Fault, inject_fault
from .kinds import KINDS
from .programs import PROGRAMS

_MAX_ATTEMPTS_PER_FAULT = 60
_PROGRESS_INTERVAL = 10


def trace_dump(directory: Path, uses_execution: bool = False) -> Report:
    """Return the report on the dump in `directory`, up to its first divergence."""
    (source,) = open_sources(directory, directory)
    source = source if uses_execution else replace(source, inputs=None, observed=None)
    tracer = Tracer(source, Platform(target=source.target or 70))
    next((step for step in tracer.run() if step.finding.check == "diverges"), None)
    return tracer.build_report()


def measure_false_alarms(dumps: Sequence[Dump]) -> None:
    verdicts = Counter[tuple[str, str]]()
    for number, dump in enumerate(dumps, 1):
        report = trace_dump(dump.directory, uses_execution=dump.variant.size % 2 == 0)
        verdicts[dump.variant.platform, report.verdict] += 1
        if report.verdict != "agrees":
            print(f"{report.verdict}: {dump.variant}: {report.reason}")
        if number % _PROGRESS_INTERVAL == 0:
            print(f"{number} of {len(dumps)} clean dumps are checked", file=sys.stderr)
    print(
        f"{len(dumps)} clean dumps: {', '.join(f'{count} {" ".join(key)}' for key, count in sorted(verdicts.items()))}"
    )


def check_fault(fault: Fault, directory: Path) -> tuple[bool, bool, Report]:
    """Return whether the checker names the pass of `fault`, whether it names its instruction, and the report."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in fault.files.items():
        (directory / name).write_text(text)
    finding = (report := trace_dump(directory)).first_divergence
    if finding is None or finding.snapshot != fault.snapshot or finding.range:
        return False, False, report
    return True, (finding.instruction or finding.counterpart) in fault.instructions, report


def measure_faults(dumps: Sequence[Dump], kinds: Sequence[str], count: int, seed: int, directory: Path) -> None:
    totals = np.zeros(3, int)
    for name in kinds:
        kind, rng, counts = KINDS[name], random.Random(f"{seed} {name}"), np.zeros(3, int)
        candidates = [dump for dump in dumps if dump.variant.program in (kind.programs or PROGRAMS)]
        candidates = [dump for dump in candidates if kind.evidence != "xla" or dump.variant.platform == "cpu"]
        seen = set()
        for _ in range(_MAX_ATTEMPTS_PER_FAULT * count * bool(candidates)):
            fault = inject_fault(dump := rng.choice(candidates), kind, rng)
            if fault is None or (key := (dump.variant, *fault[1:])) in seen:
                continue
            seen.add(key)
            case_directory = directory / f"{name.replace(' ', '-')}-{seed}-{len(seen)}"
            has_pass, has_instruction, report = check_fault(fault, case_directory)
            counts += 1, has_pass, has_instruction
            if not has_instruction:
                print(f"wrong {'instruction' if has_pass else 'pass'}: {case_directory.name}, {dump.variant}")
                print(f"{fault.new_lines.partition(', metadata=')[0][:300]}\n  {report.verdict}: {report.reason}")
            if len(seen) == count:
                break
        print(f"{name:<20}{counts[0]:>4} faults {counts[1]:>4} at the pass {counts[2]:>4} at the instruction")
        totals += counts
    print(f"{totals[0]} faults: {totals[1]} are attributed to their pass, and {totals[2]} to their instruction")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dumps", type=int, default=300)
    parser.add_argument("--faults-per-kind", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--platforms", nargs="+", choices=["cpu", "gpu"], default=["cpu"])
    parser.add_argument("--kinds", nargs="*", choices=list(KINDS), default=list(KINDS), metavar="KIND")
    parser.add_argument("--no-clean", action="store_true", help="do not check the clean dumps")
    parser.add_argument("--directory", type=Path, help="keep the dumps and the faults there, and reuse its dumps")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    with TemporaryDirectory() as scratch, np.errstate(all="ignore"):
        directory = options.directory or Path(scratch)
        variants = list_variants(list(PROGRAMS), options.platforms, options.dumps, options.seed)
        dumps = [generate_dump(variant, directory / "dumps") for variant in variants]
        if not options.no_clean:
            measure_false_alarms(dumps)
        measure_faults(dumps, options.kinds, options.faults_per_kind, options.seed, directory / "faults")
