"""Runs HLO modules through PJRT in a subprocess of the user's Python, since a dump belongs to one jaxlib.

Modules and arrays pass through files, so no text from them reaches a command line or an interpreter.
"""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.ir import Module
from passlens.compiler.runtime.inputs.npz import HostArray, read_npz, serialize_inputs

_WORKER_PATH = Path(__file__).with_name("worker_hook.py")
_TIMEOUT_SECONDS = 600
_MAX_CRASHES = 3
_MAX_MESSAGE_LENGTH = 200
_DUMP_FLAG = re.compile(r"""--xla_(?:gpu_)?dump\w*(?:=(?:"[^"]*"|'[^']*'|\S*))?""")


class PythonEnvironment(NamedTuple):
    """A Python that has JAX."""

    executable: str
    import_paths: Sequence[str] = ()
    """Its `sys.path`, if that is not the default."""
    platform: str | None = None
    """The JAX platform, such as `cpu`, if that is not the default."""
    xla_flags: str | None = None
    """The program's XLA_FLAGS, if they are not ours."""


class Job(NamedTuple):
    """One module to compile, and to execute on each of `input_sets`."""

    text: str
    module: Module
    """The module that `text` describes."""
    input_sets: Sequence[Sequence[HostArray]]
    runs_passes: bool = True
    """Otherwise the module must be scheduled, with row-major parameters and results."""
    device_count: int = 1
    """The module's number of partitions. Inputs and outputs are global arrays."""


class JobResult(NamedTuple):
    output_sets: list[dict[str, HostArray]]
    """The outputs for each input set, as saved."""
    error: str | None = None


def _shorten_message(message: str) -> str:
    return message.strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]


def _start_worker(environment: PythonEnvironment, directory: Path, extra_flags: str) -> str:
    """Run the worker on `directory`, and return how it ended, as a clause."""
    flags = os.environ.get("XLA_FLAGS", "") if environment.xla_flags is None else environment.xla_flags
    variables = {
        **os.environ,
        "XLA_FLAGS": f"{_DUMP_FLAG.sub('', flags)} {extra_flags}".strip(),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        process = subprocess.run(
            [environment.executable, _WORKER_PATH, directory],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        return f"cannot run {environment.executable}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"the compiler had not finished after {_TIMEOUT_SECONDS} s"
    if process.returncode < 0:
        return f"the compiler was ended by signal {-process.returncode}"
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"{environment.executable} exited with {process.returncode}: {last_line}"


def _write_jobs(environment: PythonEnvironment, jobs: Sequence[Job], directory: Path) -> None:
    entries = []
    for index, job in enumerate(jobs):
        (directory / f"{index}.hlo").write_text(job.text, "utf-8", "replace")
        for set_index, inputs in enumerate(job.input_sets):
            (directory / f"{index}.{set_index}.inputs.npz").write_bytes(serialize_inputs(inputs, job.module))
        dtypes = [slot.type.dtype.storage.name for slot in get_input_slots(job.module.entries)]
        settings = {"runs_passes": job.runs_passes, "device_count": job.device_count}
        entries.append({**settings, "input_set_count": len(job.input_sets), "dtypes": dtypes})
    request = {"import_paths": environment.import_paths, "platform": environment.platform, "jobs": entries}
    (directory / "jobs.json").write_text(json.dumps(request), "utf-8")


def run_jobs(environment: PythonEnvironment, jobs: Sequence[Job], extra_flags: str = "") -> list[JobResult]:
    """Return the result of each of `jobs`, with `extra_flags` added to XLA_FLAGS. A crash fails only its own job."""
    with TemporaryDirectory(prefix="passlens-") as name:
        directory = Path(name)
        _write_jobs(environment, jobs, directory)
        status_paths, ending = [directory / f"{index}.status" for index in range(len(jobs))], ""
        for _ in range(min(_MAX_CRASHES, len(jobs))):
            ending = _start_worker(environment, directory, extra_flags)
            if unfinished := [path for path in status_paths if not path.exists()]:
                unfinished[0].write_text(ending, "utf-8")
            if len(unfinished) <= 1:
                break
        results = []
        for index, (job, status_path) in enumerate(zip(jobs, status_paths)):
            error = status_path.read_text("utf-8") if status_path.exists() else ending
            paths = [] if error else [directory / f"{index}.{i}.outputs.npz" for i in range(len(job.input_sets))]
            results.append(JobResult([read_npz(x, x.name) for x in paths], _shorten_message(error) or None))
        return results
