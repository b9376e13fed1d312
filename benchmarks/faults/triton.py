"""Measures false alarms, the share of one-line faults found, and the time to a verdict, on Triton's logs.

Usage: python -m benchmarks.faults.triton [--edits 200] [--seed 0] [--correct] [--triton-python PYTHON]

An edit changes one line of one snapshot of the softmax, matmul, layer norm or attention kernel. One that is not found
is traced again on seventeen other launches, and counts as a missed fault if those expose it.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from unittest import mock

import passlens
from passlens.compiler.dialects.triton import arguments
from passlens.compiler.dialects.triton.arguments import LaunchShape
from scripts.triton_logs import LOG_NAMES, compile_kernel, read_fixture, split_snapshots

MIN_FOUND_SHARE, MAX_TIME_RATIO = 0.98, 3
_OTHER_LAUNCHES = [
    LaunchShape(tuple((x, (x + count) % 3, x % 3) for x in range(count % 2, 6, 2)), count % 4, count % 7)
    for count in range(12)
] + [
    LaunchShape(((0, 0, 0), (size - 1, 1, 1)), 1 + count % 2, count, has_partial_tiles=False, grid=(size, 3, 3))
    for count, size in enumerate((2, 8, 16, 32, 4))
]
_EDITS = {
    "comparison": (r"cmpi slt", "cmpi sle"),
    "lower bound": (r"cmpi (sge|sgt)", lambda match: f"cmpi {'sgt' if match[1] == 'sge' else 'sge'}"),
    "integer operation": (r"arith\.(addi|muli)", "arith.subi"),
    "float operation": (r"arith\.(addf|mulf|divf|maxnumf)", "arith.subf"),
    "conjunction": (r"arith\.andi", "arith.ori"),
    "integer constant": (r"(constant (?:dense<)?)(\d+)(>? : \S*i32)", lambda m: f"{m[1]}{int(m[2]) + 1}{m[3]}"),
    "float constant": (r"(constant (?:dense<)?)0\.0+e\+00", r"\g<1>1.0"),
    "operand order": (r"(arith\.(?:sub[if]|divf|divsi|remsi) )(%[\w#]+), (%[\w#]+)", r"\1\3, \2"),
    "range": (r"end = (\d+) : i32, start = 0", lambda match: f"end = {int(match[1]) + 1} : i32, start = 1"),
    "program id": (r"get_program_id x", "get_program_id y"),
    "load mask": (r"(tt\.load %[\w#]+), [^:{]*", r"\1 "),
    "store mask": (r"(tt\.store %[\w#]+, %[\w#]+), %[\w#]+", r"\1"),
    "copy mask": (r" mask %[\w#]+", ""),
    "wait count": (r"\b(num|pendings) = (\d+)", lambda match: f"{match[1]} = {int(match[2]) + 1}"),
    "function": (r"math\.exp(2?) ", lambda match: "math.exp " if match[1] else "math.exp2 "),
}


def find_first_problem(log: str) -> str | None:
    """Return the first pass in `log` that does not agree, if there is one before the conversion to LLVM."""
    steps = passlens.trace(log, device="cpu").steps
    return next((step.pass_name for step in steps[:-1] if step.check != "agrees"), None)


def create_edited_log(generator: random.Random) -> tuple[str, str]:
    """Return a description of a random edit, and a log of the two snapshots around the edited pass."""
    while True:
        name, (edit, (pattern, replacement)) = generator.choice(LOG_NAMES[:8]), generator.choice([*_EDITS.items()])
        snapshots = split_snapshots(read_fixture(name))
        first = next(index for index, text in enumerate(snapshots) if "triton-combine" in text.partition("\n")[0])
        index = generator.randrange(first + 1, len(snapshots))
        text = snapshots[index]
        if matches := list(re.finditer(pattern, text)):
            start = generator.choice(matches).start()
            edited = text[:start] + re.sub(pattern, replacement, text[start:], count=1)
            line = text[text.rfind("\n", 0, start) : text.find("\n", start)].strip()
            return f"{name}, snapshot {index}, {edit}: {line[:100]}", snapshots[index - 1] + edited


def classify_edit(log: str) -> str:
    """Return whether the edit in the last snapshot of `log` is found, missed, unchecked or harmless."""
    check = passlens.trace(log, device="cpu").steps[1].check
    if check in ("diverges", "unchecked"):
        return "found" if check == "diverges" else check
    with mock.patch.object(arguments, "LAUNCH_SHAPES", _OTHER_LAUNCHES):
        return "missed" if passlens.trace(log, device="cpu").verdict == "diverges" else "harmless"


def measure_time_ratio(python: str, name: str) -> float:
    """Print and return the CPU time of tracing the whole log `name`, relative to compiling it with `python`."""
    log, compile_seconds = compile_kernel(python, name)
    start = time.process_time()
    passlens.trace(log, device="cpu")
    seconds = time.process_time() - start
    print(f"{name}: compiled in {compile_seconds:.1f} s, traced in {seconds:.1f} s, {seconds / compile_seconds:.1f}x")
    return seconds / compile_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--correct", action="store_true", help="also trace each unedited log")
    parser.add_argument("--triton-python", help="an interpreter that has Triton, for timing")
    options = parser.parse_args()
    ratios = [measure_time_ratio(options.triton_python, f"matmul-{x}") for x in (80, 90) if options.triton_python]
    alarms = [(name, x) for name in LOG_NAMES if options.correct and (x := find_first_problem(read_fixture(name)))]
    if options.correct:
        print(f"{len(alarms)} of {len(LOG_NAMES)} correct logs have a step that does not agree: {alarms}")
    generator, counts = random.Random(options.seed), Counter[str]()
    for _ in range(options.edits):
        description, log = create_edited_log(generator)
        counts[outcome := classify_edit(log)] += 1
        print(f"{outcome}: {description}", flush=True)
    fault_count = counts.total() - counts["harmless"]
    print(f"found {counts['found']} of {fault_count} faults; {counts['harmless']} edits were harmless")
    is_accurate = not alarms and counts["found"] >= MIN_FOUND_SHARE * fault_count
    return 0 if is_accurate and max(ratios, default=0) <= MAX_TIME_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
