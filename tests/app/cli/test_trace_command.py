import json

import numpy as np

from tests.compiler.snapshots import write_fma_case
from tests.dumps import ADDED, DOUBLED, SQUARED, STEPS, run_passlens, write_dump

MISCOMPILED_STEPS = {name: text.replace(ADDED, SQUARED) for name, text in STEPS.items()}


def test_each_module_is_reported_and_worst_sets_exit_code(tmp_path):
    write_dump(write_dump(tmp_path), MISCOMPILED_STEPS, "module_0002.jit_wrong")
    process = run_passlens("trace", tmp_path, "--json")
    verdicts = [(report["module"], report["verdict"]) for report in map(json.loads, process.stdout.splitlines())]
    assert (process.returncode, verdicts) == (1, [("jit_scale", "agrees"), ("jit_wrong", "diverges")])
    assert run_passlens("trace", tmp_path, "--module", "jit_scale").returncode == 0
    assert "module_0002.jit_wrong.0002.inner.after_algsimp" in run_passlens("trace", tmp_path).stdout


def test_mismatching_observed_outputs_give_backend_verdict(tmp_path):
    np.savez(inputs := tmp_path / "in.npz", np.float32([1, 2, 3, 4]))
    for last, verdict in ((8, "agrees"), (9, "backend")):
        np.savez(observed := tmp_path / "out.npz", np.float32([2, 4, 6, last]))
        process = run_passlens(
            "trace", write_dump(tmp_path / "dump"), "--inputs", inputs, "--observed", observed, "--json"
        )
        assert json.loads(process.stdout)["verdict"] == verdict


def test_unstable_verdict_exits_with_1_and_names_the_instruction(tmp_path):
    module, inputs, observed = write_fma_case(tmp_path)
    process = run_passlens("trace", module, "--passes", "cse", "--inputs", inputs, "--observed", observed)
    assert process.returncode == 1
    assert "unstable: The mathematics is unchanged" in process.stdout
    assert "Instruction gap" in process.stdout


def test_passes_option_is_rejected_for_dump(tmp_path):
    assert (
        json.loads(run_passlens("trace", "-", "--passes", "cse", "--json", stdin=DOUBLED).stdout)["verdict"] == "agrees"
    )
    process = run_passlens("trace", write_dump(tmp_path), "--passes", "cse")
    assert (process.returncode, "--passes is for a single module" in process.stderr) == (2, True)


def test_compare_names_first_differing_pass(tmp_path):
    right, wrong = write_dump(tmp_path / "a"), write_dump(tmp_path / "b", MISCOMPILED_STEPS)
    assert run_passlens("compare", right, right).returncode == 0
    process = run_passlens("compare", right, wrong)
    assert process.returncode == 1
    assert "The runs first differ at algsimp" in process.stdout
    assert "the second has more of: 1 multiply" in process.stdout
    comparison = json.loads(run_passlens("compare", right, wrong, "--json").stdout)
    assert comparison["rows"][comparison["parting"]] == {"a": 3, "b": 3, "is_alike": False}
    assert comparison["results_parting"] == comparison["parting"]


def test_reduce_writes_executable_modules_that_diverge(tmp_path):
    out, wrong = tmp_path / "out", write_dump(tmp_path / "wrong", MISCOMPILED_STEPS)
    assert "Reduced to 4 and 2 instructions" in run_passlens("reduce", wrong, "-o", out).stdout
    before, after = (
        run_passlens("run", out / f"{name}.hlo", "--inputs", out / "inputs.npz") for name in ("before", "after")
    )
    assert (before.returncode, after.returncode, before.stdout != after.stdout) == (0, 0, True)
    assert "`algsimp` changes what `jit_scale` computes" in (out / "report.md").read_text()
    assert "is not empty" in run_passlens("reduce", wrong, "-o", out).stderr
    process = run_passlens("reduce", write_dump(tmp_path / "right"), "-o", tmp_path / "none")
    assert (process.returncode, "nothing to reduce" in process.stderr) == (2, True)


def test_saved_inputs_reproduce_divergence(tmp_path):
    wrong, saved = write_dump(tmp_path / "wrong", MISCOMPILED_STEPS), tmp_path / "inputs.npz"
    first = json.loads(run_passlens("trace", wrong, "--save-inputs", saved, "--json").stdout)
    second = json.loads(run_passlens("trace", wrong, "--inputs", saved, "--json").stdout)
    assert (second["inputs"], second["first_divergence"]) == ("given", first["first_divergence"])
