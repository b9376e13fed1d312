"""Measures Passlens beside its peers, on freshly generated programs. Exits with 1 if a target is missed.

    python -m benchmarks.speed [JOB...]

It needs Chromium, and for Model Explorer's times that command on the PATH or in MODEL_EXPLORER.
"""

import argparse
import gc
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.in_browser import measure_clicks, measure_first_graph, start_warm_server, upload_workload
from benchmarks.rows import HEADER, Row
from benchmarks.workloads import Workload
from passlens.compiler.asm import parse_module
from passlens.compiler.asm.hlo.module_parser import HloParser
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.inputs.npz import read_npz
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.app.serving import EXAMPLES, get_step_path, run_server
from tests.dumps import build_cli_command, build_environment, open_sources
from tests.programs.xla import parse_hlo

WorkloadLoader = Callable[[str], Workload]
GELU_EDIT = "(0.044715)", "(0.0457)"
# A child inherits its parent's peak memory, so a small intermediate process runs the command.
_MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, code)"""
_TIME_PYTHON_API = """
import sys, time
start = time.perf_counter()
import passlens
assert passlens.trace(*sys.argv[1:]).verdict == "agrees"
print(time.perf_counter() - start)"""


def measure_command(*arguments: object, rounds: int = 3, code: int = 0, **variables: str) -> tuple[float, float]:
    """Return the median seconds and peak megabytes of the CLI with `arguments`, which must exit with `code`.

    The cache on disk is empty, unless the environment `variables` name another.
    """
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    runs = []
    for _ in range(rounds):
        with TemporaryDirectory() as empty_cache:
            process = subprocess.run(
                [sys.executable, "-c", _MEASURE, *build_cli_command(*arguments)],
                capture_output=True,
                env=environment | {"PASSLENS_CACHE": empty_cache} | variables,
            )
        runs.append([float(word) for word in process.stdout.split()])
        assert runs[-1][2] == code, (arguments, process.stderr)
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)


def measure_best(function: Callable[[], object], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_dumps(load: WorkloadLoader) -> Iterator[Row]:
    for name, limit in (("gpt-2", 0.3), ("gpt-12", 0.3), ("resnet-32px", 1), ("gru-4", 1)):
        workload = load(name)
        seconds = measure_command("trace", workload.dump, "--inputs", workload.inputs)[0]
        job = "`trace` of a dump, against one compile with dumping"
        yield Row(job, name, seconds, workload.dumping_seconds, limit)


def measure_interfaces(load: WorkloadLoader) -> Iterator[Row]:
    workload = load("gpt-12")
    peer = workload.dumping_seconds
    for job, setup in (("", ""), (" after importing JAX", "import jax")):
        command = [sys.executable, "-c", setup + _TIME_PYTHON_API, workload.dump, workload.inputs]
        with TemporaryDirectory() as empty_cache:
            output = subprocess.check_output(command, env=build_environment(PASSLENS_CACHE=empty_cache))
        yield Row(f"`passlens.trace`{job}, against one compile", workload.name, float(output), peer, 0.3)
    with start_warm_server() as server:
        start = time.perf_counter()
        upload_workload(server, workload.dump, workload)
        yield Row("Upload to verdict, against one compile", workload.name, time.perf_counter() - start, peer, 0.3)


def write_edited_dump(workload: Workload, old: str, new: str, first_index: int | None = None) -> Path:
    """Copy the dump of `workload` with `old` replaced by `new`, from its file `first_index` or else its middle."""
    (directory := workload.directory / f"edited-{first_index}").mkdir(exist_ok=True)
    files = sorted(workload.dump.glob("*.txt"), key=lambda file: ("before_opt" not in file.name, file))
    assert old in files[0].read_text()
    for index, file in enumerate(files):
        is_edited = index >= (len(files) // 2 if first_index is None else first_index)
        (directory / file.name).write_text(file.read_text().replace(old, new if is_edited else old))
    return directory


def measure_cores(load: WorkloadLoader) -> Iterator[Row]:
    for name in ("gpt-12", "gpt2-small-training"):
        dump = load(name).dump
        times = [measure_command("trace", dump, **cores)[0] for cores in ({}, {"PASSLENS_MAX_CORES": "1"})]
        yield Row(f"`trace` on {os.process_cpu_count()} cores, against one", name, *times)
        edited = write_edited_dump(load(name), *GELU_EDIT, first_index=0)
        with TemporaryDirectory() as cache_directory:
            measure_command("trace", dump, rounds=1, PASSLENS_CACHE=cache_directory)
            seconds = measure_command("trace", edited, rounds=1, PASSLENS_CACHE=cache_directory)[0]
        yield Row("A second `trace` after editing a constant, against the first", name, seconds, times[0])


def measure_faults(load: WorkloadLoader) -> Iterator[Row]:
    loop = load("loop-20000")
    faulty = write_edited_dump(loop, "constant(0.0625)", "constant(0.0635)")
    times = measure_command("trace", faulty, code=1)[0], measure_command("trace", loop.dump)[0]
    yield Row("A fault in a loop, against the dump without it", loop.name, *times, 2)
    workload = load("gpt-12")
    faulty, options = write_edited_dump(workload, *GELU_EDIT), ("--inputs", workload.inputs)
    trace_seconds = measure_command("trace", faulty, *options, code=1)[0]
    seconds = measure_command("reduce", faulty, *options, "-o", workload.directory / "small", rounds=1)[0]
    yield Row("`reduce` of a faulty dump, against its `trace`", workload.name, seconds, trace_seconds, 1.3)
    seconds = measure_command("compare", workload.dump, faulty, *options, rounds=1, code=1)[0]
    yield Row("`compare` with the clean dump, against that `trace`", workload.name, seconds, trace_seconds, 2)


def measure_pipeline(load: WorkloadLoader) -> Iterator[Row]:
    workload = load("gpt-36")
    seconds = measure_command("trace", workload.hlo, "--passes", "optimize")[0]
    yield Row(
        "`trace --passes optimize`, against one compile",
        workload.name,
        seconds,
        workload.measure_compile_seconds(),
        0.25,
    )
    small = EXAMPLES / "01-dense-layer.hlo"
    seconds = measure_command("opt", small, "--passes", "optimize", rounds=9)[0]
    yield Row("`opt --passes optimize`, whole process", "a dense layer", seconds, limit=0.25)


def measure_reading(load: WorkloadLoader) -> Iterator[Row]:
    text = load("gpt-36").hlo.read_text()
    times = (measure_best(partial(read, text)) for read in (parse_module, parse_hlo))
    yield Row("Reading and verifying HLO, against XLA's parser", "gpt-36", *times, 2)
    texts = list(dict.fromkeys(file.read_text() for file in sorted(load("gpt-12").dump.glob("*.0*.after_*.txt"))))

    def parse_all() -> None:
        reader = HloParser()
        for text in texts:
            reader.parse_module(text, "")

    job = "The same over a dump's distinct snapshots"
    yield Row(
        job,
        "gpt-12",
        measure_best(parse_all, 3),
        measure_best(lambda: [parse_hlo(text).name for text in texts], 3),
        0.5,
    )


def measure_scaling(load: WorkloadLoader) -> Iterator[Row]:
    for arguments, form in (
        ("opt --passes optimize,lower", "hlo"),
        ("run", "hlo"),
        ("trace", "stablehlo"),
        ("trace", "dump"),
    ):
        verb, *options = arguments.split()
        small, large = (
            measure_command(verb, getattr(load(name), form), *options, rounds=1) for name in ("gpt-2", "gpt-20")
        )
        for index, unit in enumerate(("s", "MB")):
            yield Row(
                f"`{arguments}` on {form}, against a tenth of the layers",
                "gpt-20",
                large[index],
                small[index],
                12,
                unit,
            )


def measure_tensors(load: WorkloadLoader) -> Iterator[Row]:
    for name in ("gpt2-small", "resnet-224px"):
        workload = load(name)
        inputs = list(read_npz(workload.inputs.read_bytes(), "").values())
        baseline = measure_best(partial(execute_module, parse_module(workload.hlo.read_text()), Platform(), inputs), 3)
        start = time.perf_counter()
        tracer = Tracer(replace(open_sources(workload.dump, workload.directory)[0], inputs=inputs), Platform())
        assert all(step.finding.check in ("agrees", "drifts") for step in tracer.run())
        yield Row("A dump's verdict, against one plain evaluation", name, time.perf_counter() - start, baseline, 5)
        del tracer
    for name in ("gpt2-small", "chain"):
        workload = load(name)
        memory = measure_command("trace", workload.dump, "--inputs", workload.inputs, rounds=1)[1]
        yield Row("Its memory, against the inputs' size", name, memory, workload.inputs.stat().st_size / 2**20, 4, "MB")


def _measure_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def measure_storage(load: WorkloadLoader) -> Iterator[Row]:
    workload = load("gpt-12")
    with TemporaryDirectory() as data:
        with run_server(data) as server:
            files = [("file", (file.name, file.read_bytes())) for file in workload.dump.iterdir()]
            server.wait_for_run(f"/api/runs/{server.post('/api/runs', files=files).json()['runs'][0]['id']}")
        yield Row(
            "A stored dump, against its text",
            workload.name,
            _measure_megabytes(Path(data)),
            _measure_megabytes(workload.dump),
            0.02,
            "MB",
        )


def measure_routes(load: WorkloadLoader) -> Iterator[Row]:
    workload = load("gpt-12")
    with start_warm_server() as server:
        report = upload_workload(server, workload.dump, workload)
        step, run = get_step_path(report, "fusion"), f"/api/runs/{report['id']}"
        name = re.search(r"%(\S+) = \S+ tanh\(", server.get(f"{step}/module").text)[1]
        routes = [f"{step}/{route}" for route in ("ir", "graph", "diff", "changes", "rules", "outputs", "kernels")]
        routes += [f"{step}/{route}?name={name}" for route in ("instruction", "value", "value.npy")]
        for route in (*routes, run, f"{run}/export", f"{run}/comparison?other={report['id']}"):
            seconds = measure_best(lambda route=route: server.get(route).raise_for_status(), 1)
            yield Row(
                f"First `GET {route.replace(step, '…').replace(report['id'], 'ID').partition('?')[0]}`",
                workload.name,
                seconds,
            )


JOBS = {
    job.__name__.removeprefix("measure_"): job
    for job in (
        measure_dumps,
        measure_first_graph,
        measure_clicks,
        measure_reading,
        measure_pipeline,
        measure_scaling,
        measure_storage,
        measure_tensors,
        measure_interfaces,
        measure_cores,
        measure_faults,
        measure_routes,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    names, rows = parser.parse_args().jobs or JOBS, []
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    gc.set_threshold(200_000, 20, 100)  # the same thresholds as the CLI
    print(HEADER)
    with TemporaryDirectory() as directory:
        os.environ["PASSLENS_CACHE"] = str(Path(directory, "cache"))
        load = cache(partial(Workload, directory=Path(directory)))
        for name in names:
            for row in JOBS[name](load):
                print(row, flush=True)
                rows.append(row)
    return int(not all(row.is_met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
