"""Faulty kernels and workarounds, on real miscompiles of jax 0.10.2."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import passlens
from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.pjrt.executor import Job, PythonEnvironment, run_jobs
from tests.dumps import (
    ADDED,
    SQUARED,
    STEPS,
    build_cli_command,
    build_environment,
    create_environment,
    run_passlens,
    write_dump,
)

PAGE = Path(__file__).parents[3] / "docs" / "bug-report.md"
WRONG_STEPS = STEPS | dict.fromkeys(list(STEPS)[3:], SQUARED)


@pytest.fixture(scope="module")
def faulty_python(tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("jax") / "venv", "3.12", "0.10.2")


def test_commands_of_the_bug_report_page_print_what_it_shows(tmp_path, faulty_python):
    environment = build_environment(PATH=f"{faulty_python.parent}{os.pathsep}{os.environ['PATH']}")
    define_command, output = f'passlens() {{ {shlex.join(build_cli_command())} "$@"; }}\n', ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            (tmp_path / "frames.py").write_text(block)
        elif language == "sh":
            command = ["sh", "-c", define_command + block]
            process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            output = process.stdout
            assert "error" not in process.stderr.lower(), process.stderr
        else:
            assert [line for line in block.splitlines() if line not in output] == [], output


def test_faulty_kernel_in_a_loop_is_found_with_its_reproducer(tmp_path, faulty_python):
    script = """
import jax, jax.numpy as jnp, numpy as np
def add_angle(total, flags):
    zero = jnp.logical_xor(flags, flags).astype("f")
    return total @ total.T + jnp.sort(jnp.arctan2(zero, zero)), None
run_loop = jax.jit(lambda x, flags: jax.lax.scan(add_angle, jnp.sin(x), flags)[0])
print(run_loop(np.eye(5, dtype="f"), np.ones((3, 5), "i")))
"""
    process = run_passlens("record", "--json", "--", faulty_python, "-c", script, TMPDIR=str(tmp_path))
    report = json.loads(process.stdout)
    fault = report["first_backend_fault"]
    assert (report["verdict"], fault["after"], fault["turn"], fault["source"]["line"]) == ("backend", "nan", 0, 5)
    assert report["workaround"]["confirmed"]
    (directory,) = tmp_path.glob("passlens-reproducer-*")
    assert (directory / "kernel.hlo").read_text() == fault["reproducer"]
    assert passlens.trace(directory, passes="").verdict == "backend"


def test_faulty_kernel_and_workaround_of_a_sharded_module(tmp_path, faulty_python):
    script = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
def add_angle(x, flags):
    zero = jnp.logical_xor(flags, flags).astype("f")
    return jnp.sort(jnp.arctan2(zero, zero)) + x.sum(0)
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows"))
jax.jit(add_angle, in_shardings=rows)(np.eye(4, 3, dtype="f"), np.ones((4, 3), "i"))
"""
    process = run_passlens("record", "--json", "--", faulty_python, "-c", script, TMPDIR=str(tmp_path))
    report = json.loads(process.stdout)
    assert (report["first_backend_fault"]["source"]["line"], report["workaround"]["confirmed"]) == (6, True)


def test_fault_that_the_real_compiler_does_not_repeat_is_not_confirmed(tmp_path):
    report = passlens.trace(write_dump(tmp_path, WRONG_STEPS), python=sys.executable)
    assert (report.workaround.xla_flags, report.workaround.confirmed) == ("--xla_disable_hlo_passes=algsimp", False)
    assert "gives the right outputs too" in report.workaround.reason


@pytest.mark.parametrize(
    ("pass_name", "reason"), [("spmd-partitioning", "XLA requires"), ("a --xla_dump_to=b", "no single pass")]
)
def test_required_pass_and_invalid_name_get_no_flag(tmp_path, pass_name, reason):
    steps = {name.replace("algsimp", pass_name): text for name, text in WRONG_STEPS.items()}
    workaround = passlens.trace(write_dump(tmp_path, steps), python=sys.executable).workaround
    assert (workaround.xla_flags, workaround.confirmed, reason in workaround.reason) == ("", False, True)


@pytest.mark.parametrize(("script", "cause"), [("#!/bin/sh\nkill -SEGV $$\n", "signal 11"), ("", "cannot run")])
def test_crash_of_the_compiler_loses_no_verdict(tmp_path, script, cause):
    (python := tmp_path / "python").write_text(script)
    python.chmod(0o755)
    dump = write_dump(tmp_path / "dump", WRONG_STEPS)
    process = run_passlens("trace", dump, "--python", python, "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["verdict"], report["workaround"]["confirmed"]) == (1, "diverges", False)
    assert cause in report["workaround"]["reason"]


def test_module_that_xla_rejects_fails_only_its_own_job():
    text = ADDED.replace("f32", "bf16")
    job = Job(text, parse_module(text), [[np.float32([1, 2, 3, 4])]])
    rejected, accepted = run_jobs(PythonEnvironment(sys.executable), [job._replace(text="HloModule {"), job])
    assert rejected.error and not accepted.error
    assert (accepted.output_sets[0]["arr_0"].view("u2").astype("u4") << 16).view("f4").tolist() == [2, 4, 6, 8]
