"""The Python API, as `import passlens` gives it."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import passlens

MISCOMPILE = Path(__file__).parents[2] / "app" / "examples" / "00-miscompile.tar.xz"
SUBTRACT = """HloModule subtract
ENTRY main {
  x = f32[2] parameter(0)
  y = f32[2] parameter(1)
  ROOT z = f32[2] subtract(x, y)
}
"""
X, Y = np.float32([5, 7]), np.float32([1, 2])


def test_import_loads_neither_numpy_nor_compiler():
    script = "import sys, passlens; print([m for m in sys.modules if m.startswith(('numpy', 'passlens.'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert all(getattr(passlens, name) and name in dir(passlens) for name in passlens.__all__)
    assert not hasattr(passlens, "Session")


def test_report_is_frozen_and_equals_command_line_json():
    report = passlens.trace(MISCOMPILE, device="cpu")
    assert (report.verdict, report.first_divergence.pass_name) == ("diverges", "algsimp")
    assert report.steps[report.first_divergence.step].check == "diverges"
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.verdict = "agrees"
    command = [sys.executable, "-c", "from passlens.app.cli import main; main()", "trace", MISCOMPILE]
    output = subprocess.run([*command, "--json", "--device", "cpu"], capture_output=True).stdout
    assert report.to_dict() == json.loads(output)


def test_documented_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    output = capsys.readouterr().out
    assert "fusions-to-kernels" in output and "output 0 (result['logits'])" in output


def test_string_is_path_or_text(tmp_path):
    (path := tmp_path / "{module}.hlo").write_text(SUBTRACT)
    for source in (SUBTRACT, SUBTRACT.replace("\n", " "), path, str(path)):
        report = passlens.trace(source, passes="cse")
        assert (report.module, report.inputs, report.verdict) == ("subtract", "generated", "agrees")
        assert [step.pass_name for step in report.steps] == ["input", "cse"]


def test_arrays_are_sequences_mappings_or_files(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", X, Y)
    for inputs in ([X, Y], ([5.0, 7.0], [1.0, 2.0]), {"y": Y, "x": X}, path, str(path)):
        assert passlens.trace(SUBTRACT, inputs, [X - Y], "cse").verdict == "agrees"
        assert passlens.trace(SUBTRACT, inputs, Y - X, "cse").verdict == "backend"


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f8e5m2", ml_dtypes.float8_e5m2)])
def test_arrays_may_have_types_that_numpy_lacks(name, dtype):
    x, y, expected, other = (np.array(values, dtype) for values in ([4, 6], [1, 2], [3, 4], [0, 4]))
    assert passlens.trace(SUBTRACT.replace("f32", name), [x, y], [expected], "cse").verdict == "agrees"
    assert passlens.trace(SUBTRACT.replace("f32", name), [x, y], [other], "cse").verdict == "backend"


def test_several_modules_give_worst_report_or_selected_one(tmp_path):
    (tmp_path / "a.hlo").write_text(SUBTRACT)
    (tmp_path / "b.hlo").write_text(
        SUBTRACT.replace("HloModule subtract", "HloModule unknown").replace("subtract(", "f(")
    )
    reports = passlens.trace_all(tmp_path, passes="cse")
    assert [(report.module, report.verdict) for report in reports] == [("subtract", "agrees"), ("unknown", "unchecked")]
    assert passlens.trace(tmp_path, passes="cse").module == "unknown"
    assert passlens.trace(tmp_path, passes="cse", module="subtract").verdict == "agrees"


def test_limits_apply_to_one_call(monkeypatch):
    with pytest.raises(passlens.InputError, match="over the limit of 2 instructions"):
        passlens.trace(SUBTRACT, limits=passlens.Limits(max_instructions=2))
    assert passlens.trace(SUBTRACT, passes="").verdict == "agrees"
    monkeypatch.setenv("PASSLENS_MAX_INSTRUCTIONS", "1")
    with pytest.raises(passlens.InputError, match="over the limit of 1 instructions"):
        passlens.trace(SUBTRACT)
    assert passlens.trace(SUBTRACT, passes="", limits=passlens.Limits()).verdict == "agrees"
    with pytest.raises(passlens.InputError, match="max_memory must be a positive integer, not '1GB'"):
        passlens.Limits(max_memory="1GB")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.hlo",), "cannot read missing.hlo"),
        ((42,), "expected a path or a module's text, not int"),
        ((SUBTRACT.replace("(x, y)", "(x, w)"),), r"<text>:5:\d+: "),
        ((SUBTRACT, [X]), "inputs has 1 arrays, but the module takes 2"),
        ((SUBTRACT, [X, None]), "inputs: arr_1 is not a numeric array"),
        ((SUBTRACT, {"x": X, "y": X[:1]}), r"the parameter y is f32\[2\]"),
        ((SUBTRACT, None, [X]), "without the inputs"),
        ((SUBTRACT, None, None, "no-such-pass"), "no-such-pass"),
        ((SUBTRACT, None, None, None, "tpu"), "auto, cpu or cuda"),
        ((MISCOMPILE, None, None, "cse"), "a dump has been through its own passes"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(passlens.InputError, match=message):
        passlens.trace(*arguments)
