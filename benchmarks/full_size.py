"""Measures verdicts on dumps of full-size programs: time, memory, and how many injected faults are attributed.

Usage: python -m benchmarks.full_size [--jax-python PYTHON] [--edits 200] [--seed 0] [--edit-seed 0]
    [--programs NAME...] [--directory DIRECTORY]

`--jax-python` is an interpreter that can run `benchmarks.full_size_programs`. The seeds choose sizes and edits. Times
are CPU seconds, on one core and with an empty cache. `--directory` keeps the dumps for later runs, and each error.
A mutation changes one line of a snapshot that differs from the one before, and the two are traced. One that does not
verify or is structurally equal is drawn again. `full_size_labels` labels it as a fault, harmless or undecided, and each
label is counted apart. `--edits` is the number of faults.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import passlens
from benchmarks.faults import line_edits
from benchmarks.full_size_labels import Label, is_possible_fault, label_edit, list_snapshots
from benchmarks.rows import HEADER, Row

SHARDED_PROGRAMS = ("sharded_transformer", "expert_parallel_layer", "spatially_sharded_network")
SIZES = {
    "transformer_training": {"layers": (18, 28, 40), "width": (4608, 6144), "batch": (3, 6), "length": (3000, 8192)},
    "transformer_decoding": {"layers": (10, 14), "width": (5120, 7168), "batch": (20, 48), "length": (9000, 32768)},
    "routed_experts": {"experts": (48, 96), "width": (3072, 5120), "batch": (49152, 98304)},
    "image_network": {"features": (96, 160), "batch": (48, 96), "side": (448, 600)},
    "sharded_transformer": {"layers": (36, 60), "width": (6144, 10240), "batch": (256, 384), "length": (1536, 4096)},
    "expert_parallel_layer": {"experts": (128, 256), "width": (3072, 6144), "batch": (98304, 262144)},
    "spatially_sharded_network": {"features": (48, 96), "batch": (8, 12), "side": (2048, 3072)},
    "pipelined_transformer": {"layers": (21, 30), "width": (5120, 8192), "batch": (16, 48), "devices": (8, 16)},
    "windowed_transformer": {"layers": (21, 30), "width": (5120, 8192), "batch": (16, 48), "devices": (8, 16)},
}
"""For each program, the values that each size is drawn from."""
SMALL_SIZES = {"layers": 5, "width": 32, "vocabulary": 96, "batch": 8, "length": 24}
SMALL_EXPERT_SIZES = {"experts": 8, "width": 32, "hidden": 24, "batch": 96}
SMALL_PROGRAMS = {
    "transformer_decoding": SMALL_SIZES | {"layers": None},
    "routed_experts": SMALL_EXPERT_SIZES,
    "expert_parallel_layer": SMALL_EXPERT_SIZES,
    "image_network": {"features": 8, "batch": 2, "side": 32},
    "spatially_sharded_network": {"features": 8, "batch": 2, "side": 64},
}
"""The sizes at which each program can be executed, if not `SMALL_SIZES`. None keeps the full size."""
TENFOLD_PROGRAMS = ("transformer_training", "routed_experts")


def drop_all_reduce(line: str, rng: random.Random) -> str:
    return re.sub(r" all-reduce\((%[^,)]+)\).*", r" copy(\1)", line)


def change_devices(line: str, rng: random.Random) -> str:
    """Drop the last pair of a permute, or replace the groups along one axis of a 4x2 mesh by others of their size."""
    mesh = r"replica_groups=mesh\['\w+'=4,'\w+'=2\]"
    line = re.sub(mesh + r" \{'(model|axis_1)'\}", "replica_groups=[4,2]<=[2,4]T(1,0)", line)
    line = re.sub(mesh + r" \{'(data|axis_0)'\}", "replica_groups=[2,4]<=[8]", line)
    return re.sub(r"(source_target_pairs=\S*),\{\d+,\d+\}\}", r"\1}", line)


EDITS = line_edits.EDITS | {"dropped all-reduce": drop_all_reduce, "devices": change_devices}


class Dump(NamedTuple):
    directory: Path
    compile_seconds: float
    verdict_seconds: float
    peak_megabytes: float
    report: dict


def compile_dump(jax_python: str, parent_directory: Path, program: str, sizes: dict[str, int]) -> tuple[Path, float]:
    """Return the dump of `program` at `sizes` and the CPU seconds of its compile, which runs unless the dump exists."""
    settings = [f"{name}={value}" for name, value in sizes.items()]
    directory = parent_directory / ",".join([program, *settings])
    if not (timing_file := directory.with_suffix(".json")).exists():
        command = [jax_python, "-m", "benchmarks.full_size_programs", directory, program, *settings]
        timing_file.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return directory, json.loads(timing_file.read_text())


def measure_dump(directory: Path, compile_seconds: float) -> Dump:
    command = [Path(sys.executable).with_name("passlens"), "trace", directory, "--json", "--device", "cpu"]
    with TemporaryDirectory() as cache_directory:
        environment = os.environ | {"PASSLENS_CACHE": cache_directory}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            report, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    return Dump(directory, compile_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, report)


def list_sizes(program: str, seed: int) -> list[dict[str, int]]:
    """Return sizes of `program` and, for some programs, the same on 256 devices or with ten times the batch."""
    rng = random.Random(f"{seed} {program}")
    sizes = {name: rng.choice(values) for name, values in SIZES[program].items()}
    if program in SHARDED_PROGRAMS:
        return [sizes | {"devices": 8}, sizes | {"devices": 256}]
    return [sizes, sizes | {"batch": 10 * sizes["batch"]}] if program in TENFOLD_PROGRAMS else [sizes]


def get_small_sizes(program: str, seed: int) -> dict[str, int]:
    sizes = list_sizes(program, seed)[0]
    return sizes | {name: size for name, size in SMALL_PROGRAMS.get(program, SMALL_SIZES).items() if size}


def measure_program(jax_python: str, directory: Path, program: str, seed: int) -> tuple[Path, Path]:
    """Print the costs of the verdicts on `program`. Return its first dump, and one at small sizes."""
    dumps = [measure_dump(*compile_dump(jax_python, directory, program, x)) for x in list_sizes(program, seed)]
    for dump in dumps:
        job = f"The verdict `{dump.report['verdict']}`, against one compile"
        print(Row(job, dump.directory.name, dump.verdict_seconds, dump.compile_seconds, 3))
        print(Row("Its memory", program, dump.peak_megabytes, limit=2000, unit="MB"))
    for dump in dumps[1:]:
        job = "256 devices against 8" if program in SHARDED_PROGRAMS else "Ten times the batch"
        print(Row(job, program, dump.verdict_seconds, dumps[0].verdict_seconds, 1.5))
    return dumps[0].directory, compile_dump(jax_python, directory, program, get_small_sizes(program, seed))[0]


class Mutation(NamedTuple):
    snapshot: str
    description: str
    label: Label


def inject_fault(dump: Path, small_dump: Path, kind: str, rng: random.Random, directory: Path) -> Mutation | None:
    """Write two consecutive snapshots of `dump` to `directory`, the second with a mutation of `kind`."""
    files, seed = list_snapshots(dump), rng.random()
    index = rng.randrange(1, len(files))
    if (text := files[index].read_text()) == files[index - 1].read_text():
        return None

    def edit_line(line: str) -> str | None:
        return EDITS[kind](line, random.Random(seed))

    lines = [line for line in text.splitlines() if line.startswith("  ") and " = " in line]
    rng.shuffle(lines)
    if not (line := next((line for line in lines if edit_line(line) not in (None, line)), None)):
        return None
    mutated = text.replace(f"\n{line}\n", f"\n{edit_line(line)}\n", 1)
    if not is_possible_fault(text, mutated):
        return None
    (directory / files[index - 1].name).write_text(files[index - 1].read_text())
    (directory / files[index].name).write_text(mutated)
    description = " to ".join(x.partition(", metadata=")[0].strip()[:200] for x in (line, edit_line(line)))
    return Mutation(files[index].name, description, label_edit(files[index], line, edit_line, small_dump))


def measure_faults(dumps: dict[Path, Path], count: int, seed: int, directory: Path) -> None:
    """Trace mutations of `dumps`, which maps each to its small dump, until `count` of them are faults."""
    totals, attributed, rng = Counter[Label](), Counter[Label](), random.Random(seed)
    while totals["fault"] < count:
        kind, dump = rng.choice(list(EDITS)), rng.choice(list(dumps))
        with TemporaryDirectory() as scratch:
            if not (mutation := inject_fault(dump, dumps[dump], kind, rng, Path(scratch))):
                continue
            report, label = passlens.trace(scratch, device="cpu"), mutation.label
            diverges = bool(report.first_divergence and report.first_divergence.snapshot == mutation.snapshot)
            totals[label] += 1
            attributed[label] += diverges
            if diverges != (label == "harmless"):
                continue
            kept = shutil.copytree(scratch, directory / f"{label}-{seed}-{totals.total()}", dirs_exist_ok=True)
        step = next(step for step in report.steps if step.snapshot == mutation.snapshot)
        print(f"{kept.name}: {dump.name}, {step.snapshot}, {mutation.description}\n  {step.check} {step.note or ''}")
    print(f"{attributed['fault']} of {totals['fault']} faults are attributed to their pass")
    print(f"{attributed['undecided']} of {totals['undecided']} undecided mutations are too")
    print(f"{attributed['harmless']} of {totals['harmless']} harmless mutations raise an alarm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jax-python", default=sys.executable)
    parser.add_argument("--edits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--edit-seed", type=int, default=0)
    parser.add_argument("--programs", nargs="+", choices=SIZES, default=list(SIZES), metavar="NAME")
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory() as scratch:
        os.environ |= {"PASSLENS_MAX_CORES": "1", "PASSLENS_CACHE": scratch}
        (directory := options.directory or Path(scratch)).mkdir(parents=True, exist_ok=True)
        print(HEADER)
        dumps = dict(measure_program(options.jax_python, directory, x, options.seed) for x in options.programs)
        measure_faults(dumps, options.edits, options.edit_seed, directory)
