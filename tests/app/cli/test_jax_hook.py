"""The hook wraps private JAX functions, so it is tested under older releases as well as the installed one."""

import json
import sys
from pathlib import Path

import pytest

from tests.dumps import create_environment, open_sources, run_passlens

PROGRAM = Path(__file__).with_name("captured_program.py")


@pytest.mark.parametrize(
    ("python_version", "jax_version"), [("3.10", "0.6.0"), ("3.12", "0.8.2"), ("3.12", "0.11.2"), (None, None)]
)
def test_every_kind_of_argument_is_captured(tmp_path, python_version, jax_version):
    python = create_environment(tmp_path / "venv", python_version, jax_version) if jax_version else sys.executable
    dump = tmp_path / "dump"
    process = run_passlens("record", "--json", "-o", dump, "--", python, PROGRAM)
    assert process.returncode == 0, process.stderr
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert [report["module"] for report in reports if report["inputs"] != "given"] == ["jit_negate_replicated"]
    assert "jit_negate_replicated: the replicas of an input differ" in process.stderr

    def list_arrays(function_name):
        selected = (source for source in dumped_sources if source.name.endswith(function_name))
        return sorted([x.ravel().tolist() for x in (*source.inputs, *source.observed)] for source in selected)

    dumped_sources = [source for source in open_sources(dump, tmp_path) if source.inputs is not None]
    assert list_arrays("update_weights") == [[[*range(8)], [7, 9], [2], [*range(0, 16, 2)], [7, 9], [3]]]
    assert list_arrays("widen_types") == [[[1.5, -2], [-3, 7], [-1.5, 5], [1.5, -2]]]
    assert list_arrays("print_and_double") == [[[21], [42]]]
    assert [[0, 1, 2, 3], [6] * 4] in list_arrays("")  # The name of a pmap's module depends on the release.
    assert list_arrays("scale_by_count") == [[[3], [False], [3]]]
    assert list_arrays("add_offset") == [[[1], [11]], [[1], [21]], [[1], [31]]]
    if jax_version != "0.6.0":
        ((initial, *outputs),) = list_arrays("increment_reference")
        assert (initial, sorted(outputs)) == ([1, 1], [[2, 2], [4]])
