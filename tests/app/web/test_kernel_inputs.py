"""The server executes a Triton kernel again on the arguments that it was traced with."""

import io

import numpy as np

from scripts.triton_logs import read_fixture, split_snapshots
from tests.compiler.dialects.triton.test_given_arguments import SOFTMAX_ARGUMENTS


def test_stored_inputs_keep_launch_of_kernel(server):
    first, second, *_ = split_snapshots(read_fixture("softmax-80"))
    np.savez(inputs := io.BytesIO(), **SOFTMAX_ARGUMENTS | {"logits_ptr": np.zeros((208, 48), "f4")})
    log = first + second.replace("math.exp ", "math.exp2 ")
    report = server.trace_file(log, "kernel.log", [("inputs", ("inputs.npz", inputs.getvalue()))])
    assert (report["verdict"], report["inputs"]) == ("diverges", "given")
    *_, row_count, width, _, _, grid = np.load(
        io.BytesIO(server.get(f"/api/runs/{report['id']}/steps/1/inputs.npz").content)
    ).values()
    assert (row_count, width, list(grid)) == (208, 32, [70])
    assert server.read(f"/api/runs/{report['id']}/steps/1/outputs")
