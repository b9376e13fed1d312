import json
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from passlens.app.cli.recording.pruner import Pruner
from tests.dumps import SQUARED, STEPS, build_cli_command, build_environment, run_passlens, write_dump

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs jax")
STEP = """
import jax, numpy as np
@jax.jit
def step(w):
    return jax.numpy.tanh(w @ w) / 3
w = np.eye(32, dtype="f")
"""


def run_record(directory, script, **variables):
    process = run_passlens("record", "--json", "-o", directory, "--", sys.executable, "-c", script, **variables)
    return process, {report["module"]: report for report in map(json.loads, process.stdout.splitlines())}


@needs_jax
def test_crashing_loop_leaves_small_dump_and_verdict(tmp_path):
    loop = """
import glob, os
for _ in range(200):
    w = step(w).block_until_ready()
print("trained", *sorted(path.rpartition("_")[2] for path in glob.glob(os.environ["DUMP"] + "/*/*.npz")), flush=True)
os.kill(os.getpid(), 9)
"""
    process, reports = run_record(tmp_path, STEP + loop, DUMP=str(tmp_path))
    assert (process.returncode, reports["jit_step"]["verdict"], reports["jit_step"]["inputs"]) == (4, "agrees", "given")
    assert "trained 0.inputs.npz 0.outputs.npz 128.inputs.npz 128.outputs.npz\n" in process.stderr
    assert all(text in process.stderr for text in ("signal 9", f"passlens serve {tmp_path}"))
    assert len(list(tmp_path.glob("*/*.inputs.npz"))) == 1


@needs_jax
def test_processes_dump_into_separate_directories(tmp_path):
    script = f"""
import multiprocessing, subprocess, sys
subprocess.run([sys.executable, "-c", {STEP + "step(w * 2)"!r}], check=True)
child = multiprocessing.get_context("fork").Process(target=exec, args=({STEP + "step(w * 3)"!r}, {{}}))
child.start()
child.join()
{STEP}
step(w)
"""
    process, _ = run_record(tmp_path, script)
    assert "3 modules: 3 agrees" in process.stderr
    assert sorted(np.load(path)["arr_0"].max() for path in tmp_path.glob("*/*.inputs.npz")) == [1, 2, 3]


@needs_jax
def test_arrays_over_the_limit_are_replaced_by_generated_inputs(tmp_path):
    process, reports = run_record(tmp_path, STEP + "step(np.eye(512, dtype='f'))", PASSLENS_MAX_UNPACKED="1000000")
    assert (process.returncode, reports["jit_step"]["inputs"]) == (0, "generated")
    assert "stopped capturing the arrays of jit_step: 1,048,576 more bytes" in process.stderr


def test_unsupported_jax_is_reported_and_the_program_still_runs(tmp_path):
    (tmp_path / "jax.py").write_text("VERSION = 'without private modules'")
    process, _ = run_record(tmp_path / "dump", "import jax; print(jax.VERSION)", PYTHONPATH=str(tmp_path))
    assert "cannot capture arrays under this version of jax" in process.stderr
    assert "without private modules" in process.stderr


@needs_jax
def test_compilation_cache_does_not_suppress_dump(tmp_path):
    settings = {"enable_compilation_cache": True, "compilation_cache_dir": str(tmp_path / "cache")}
    settings |= {"persistent_cache_min_compile_time_secs": 0}
    script = (
        STEP + "".join(f"jax.config.update('jax_{key}', {value!r})\n" for key, value in settings.items()) + "step(w)"
    )
    for directory in ("first", "second"):
        assert len(run_record(tmp_path / directory, script)[1]["jit_step"]["steps"]) > 10
        assert any((tmp_path / "cache").iterdir())


@needs_jax
def test_program_sharded_over_eight_devices_agrees(tmp_path):
    script = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("batch", "model"))
def create_sharded_array(shape, *axes):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))
def loss(weights, x):
    return (jax.nn.softmax(jax.nn.gelu(x @ weights[0]) @ weights[1]) ** 2).mean()
weights = create_sharded_array((8, 16), None, "model"), create_sharded_array((16, 6), "model")
jax.jit(jax.value_and_grad(loss))(weights, create_sharded_array((4, 8), "batch"))
"""
    process, reports = run_record(tmp_path, script)
    assert (process.returncode, reports["jit_loss"]["verdict"]) == (0, "agrees"), reports["jit_loss"]["reason"]
    assert any("all-reduce" in path.read_text() for path in tmp_path.glob("*/*jit_loss.cpu_after_optimizations.txt"))
    assert "on the inputs and outputs that it really had" in process.stderr


def test_user_flags_and_sitecustomize_are_preserved(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'user_value'")
    script = "import os, sitecustomize; print(sitecustomize.MARK, os.environ['XLA_FLAGS'])"
    process, _ = run_record(tmp_path / "a dump", script, XLA_FLAGS="--xla_user_flag=1", PYTHONPATH=str(tmp_path))
    assert f'user_value --xla_user_flag=1 --xla_dump_to="{tmp_path}/a dump"' in process.stderr
    assert (process.returncode, "XLA compiled nothing" in process.stderr) == (2, True)


def build_mock_compiler_script(tmp_path, final_statement):
    """Return a script that mocks a compiler which dumps three files and then executes `final_statement`."""
    write_dump(tmp_path / "made", dict(list(STEPS.items())[:3]))
    copy = f"shutil.copytree('{tmp_path}/made', '{tmp_path}/dump', dirs_exist_ok=True)"
    return f"import os, shutil, time; {copy}; {final_statement}"


def test_crash_during_compilation_fails_module(tmp_path):
    process, reports = run_record(tmp_path / "dump", build_mock_compiler_script(tmp_path, "os.kill(os.getpid(), 9)"))
    assert (process.returncode, reports["jit_scale"]["verdict"]) == (1, "failed")
    assert "algsimp or a later pass" in reports["jit_scale"]["reason"]


def test_sigterm_stops_program_and_prints_verdict(tmp_path):
    script = build_mock_compiler_script(tmp_path, "print('running', flush=True); time.sleep(600)")
    arguments = build_cli_command("record", "-o", tmp_path / "dump", sys.executable, "-c", script)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=build_environment()) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGTERM)
        assert "XLA stopped compiling" in process.stdout.read()
    assert process.returncode == 4


def test_failing_command_that_compiles_nothing_exits_with_4():
    process = run_passlens("record", "false")
    assert (process.returncode, process.stderr) == (4, "The command exited with 1 before XLA compiled anything.\n")


def test_summary_is_short_and_lists_the_worst_module_first(tmp_path):
    for number in range(1, 6):
        write_dump(tmp_path / "made", module=f"module_000{number}.initializer_{number}")
    write_dump(tmp_path / "made", {**STEPS, "cpu_after_optimizations": SQUARED}, "module_0009.train_step")
    process = run_passlens("record", "-o", tmp_path / "dump", "cp", "-r", f"{tmp_path}/made/.", tmp_path / "dump")
    counts, worst, agreeing, missing_arrays = process.stdout.splitlines()[-4:]
    assert (process.returncode, counts) == (1, "6 modules: 1 diverges, 5 agrees")
    assert worst.startswith("  diverges: train_step. ")
    assert agreeing == "  agrees: initializer_1, initializer_2, initializer_3 and 2 more"
    assert "For another framework" in missing_arrays
    assert "initializer_5" not in process.stdout
    assert process.stderr.startswith("Checking module 1 of 6: initializer_1, step 1 of 6\n")


@pytest.mark.parametrize(("late_factor", "verdict", "kept_index"), [(2, "agrees", 0), (3, "backend", 64)])
def test_fault_in_a_late_execution_is_reported_and_reproducible(tmp_path, late_factor, verdict, kept_index):
    write_dump(tmp_path / "made")
    for index, values in ((0, np.zeros(4, "f")), (64, np.arange(4, dtype="f"))):
        np.savez(tmp_path / f"made/module_0001.execution_{index}.inputs.npz", values)
        np.savez(tmp_path / f"made/module_0001.execution_{index}.outputs.npz", values * late_factor)
    dump = tmp_path / "dump"
    process = run_passlens("record", "--json", "-o", dump, "cp", "-r", f"{tmp_path}/made/.", dump)
    assert json.loads(process.stdout)["verdict"] == verdict
    assert {path.name.split(".")[1] for path in dump.glob("*.npz")} == {f"execution_{kept_index}"}
    assert json.loads(run_passlens("trace", "--json", dump).stdout)["verdict"] == verdict


def test_missing_command_and_nonempty_directory_are_errors(tmp_path):
    assert "cannot run no-such-program" in run_passlens("record", "no-such-program").stderr
    assert "is not empty" in run_passlens("record", "-o", write_dump(tmp_path), "true").stderr


def test_pruner_deletes_only_modules_after_budget(tmp_path):
    pruner = Pruner(tmp_path)
    pruner.budget = 5000
    other_files = {"a": {"execution_0.inputs.npz": "x" * 9000}, "b": {"ptx": "x" * 9000}, "c": {}}
    for process, others in other_files.items():
        write_dump(tmp_path / process, others=others)
        pruner.prune_modules()
    file_counts = [len(list((tmp_path / process).iterdir())) for process in other_files]
    assert (file_counts, pruner.dropped) == ([len(STEPS) + 1, len(STEPS) + 1, 0], 1)


@needs_jax
def test_first_non_finite_execution_is_kept_under_every_dispatch(tmp_path):
    script = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

def create_step(name):
    def step(state, label, batch):
        remaining = state["remaining"] - batch
        return {"remaining": remaining}, 1 / remaining.sum(), jnp.full(2, -jnp.inf)
    step.__name__ = name
    return step

sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
for name, donated in {"plain": (), "donated": 0, "sharded": 0, "compiled": 0}.items():
    state = {"remaining": jax.device_put(np.full(2, 22, "f"), sharding if name == "sharded" else None)}
    step, batch = jax.jit(create_step(name), static_argnums=1, donate_argnums=donated), np.ones(2, "f")
    compiled = step.lower(state, "label", batch).compile() if name == "compiled" else None
    for _ in range(22 if name == "plain" else 40):
        batch[:] = 1
        state = jax.block_until_ready(compiled(state, batch) if compiled else step(state, "label", batch))[0]
        batch[:] = 7
    assert compiled or step._cache_size() == 1
"""
    process, reports = run_record(tmp_path, script)
    assert process.returncode == 0, process.stderr
    findings = {name: report["first_nan"] for name, report in reports.items()}
    assert {name: finding["execution"] for name, finding in findings.items()} == dict.fromkeys(
        ["jit_plain", "jit_donated", "jit_sharded", "jit_compiled"], 21
    )
    for finding in findings.values():
        assert (finding["source"]["line"], [operand["value"] for operand in finding["operands"]]) == (10, ["1", "0"])
    assert "In execution 21, the first value that is not finite" in process.stderr


@needs_jax
def test_first_non_finite_execution_is_found_inside_a_window_of_unexamined_ones(tmp_path):
    script = """
import os, jax, numpy as np

def create_step(name, faulty_output, donated):
    def step(state, batch):
        values = dict.fromkeys(["weights", "latest", "loss"], batch[0]) | {faulty_output: 1 / batch[0]}
        weights = state["weights"] + values["weights"].astype(state["weights"].dtype)
        return {"weights": weights, "latest": values["latest"] + 1 / state["latest"]}, values["loss"] * 2
    step.__name__ = name
    return jax.jit(step, donate_argnums=donated)

batch, copy_state = np.ones(2, "f"), jax.jit(lambda x: jax.tree.map(jax.numpy.copy, x), donate_argnums=0)
for name in "weights", "latest", "loss", "weights_kept", "weights_bf16", "weights_resized", "latest_kept", "loss_moved":
    step = create_step(name, name.partition("_")[0], () if "kept" in name else 0)
    state = jax.device_put({"weights": np.ones(3, "bfloat16" if "bf16" in name else "f"), "latest": np.float32(1)})
    if "resized" in name:
        step(jax.tree.map(jax.numpy.copy, state), np.ones(1, "f"))
    for index in range(206 if "moved" in name else 250):
        batch[:] = index != 203
        if "resized" in name and index == 205:
            state = step(state, batch[:1])[0]
        state = jax.block_until_ready(step(state, batch))[0]
        state = copy_state(state) if "moved" in name and index == 100 else state
os._exit(0)
"""
    process, _ = run_record(tmp_path, script)
    assert process.returncode == 0 and "stopped capturing" not in process.stderr, process.stderr
    findings = [(x["module"], x["first_nan"]) for x in map(json.loads, process.stdout.splitlines()) if x["first_nan"]]
    assert sorted(finding["execution"] for _, finding in findings) == [1] + [203] * 8, findings
    assert [name for name, finding in findings if finding["execution"] == 1] == ["jit_weights_resized"]
