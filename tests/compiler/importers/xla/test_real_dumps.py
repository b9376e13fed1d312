"""Dumps that the installed XLA writes."""

import numpy as np
import pytest

from tests.dumps import EVERY_PASS, check_source, open_sources

jax = pytest.importorskip("jax")
from tests.programs import lower_example  # noqa: E402


def compile_with_dump(lowered, arguments, directory, **options):
    compiled = lowered.compile(compiler_options={"xla_dump_to": str(directory), **EVERY_PASS, **options})
    outputs = [np.asarray(x) for x in jax.tree.leaves(compiled(*arguments))]
    (source,) = open_sources(directory, directory)
    return source, outputs


@pytest.mark.parametrize("name", ["decode_with_cache", "graph_attention", "heat_equation", "k_means", "viterbi"])
def test_every_snapshot_agrees(name, tmp_path):
    source, _ = compile_with_dump(*lower_example(name), tmp_path, xla_dump_hlo_snapshots=True)
    report = check_source(source)
    assert report["verdict"] == "agrees", report["reason"]
    assert report["inputs"] == "given"
    assert sum(step["changed"] for step in report["steps"]) > 5


def test_every_instruction_of_a_fusion_has_a_counterpart(tmp_path):
    source, _ = compile_with_dump(*lower_example("variational_autoencoder"), tmp_path)
    snapshots = list(source.snapshots())
    fusion_index = next(index for index, snapshot in enumerate(snapshots) if ".after_fusion." in snapshot.file)
    before = {op.name: op for op in snapshots[fusion_index - 1].module.iter_ops()}
    new_ops = [
        op for op in snapshots[fusion_index].module.iter_ops() if op.name not in before and op.kind != "parameter"
    ]
    counterparts = snapshots[fusion_index].lineage.compute_counterparts()
    assert len(new_ops) > 50
    assert all(before[counterparts[op.name]].type == op.type for op in new_ops)


def test_snapshot_arrays_of_every_dtype_round_trip(tmp_path):
    types = "bool int8 uint8 int16 uint16 int32 uint32 float16 bfloat16 float32 complex64 float8_e4m3fn"
    arrays = [np.arange(6).reshape(2, 3).astype(jax.numpy.dtype(name)) for name in types.split()]
    lowered = jax.jit(lambda *xs: [x.T for x in xs]).lower(*arrays)
    source, outputs = compile_with_dump(lowered, arrays, tmp_path, xla_dump_hlo_snapshots=True)
    for actual, expected in zip([*source.inputs, *source.observed], [*arrays, *outputs], strict=True):
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype))


def test_elided_constants_name_the_flag(tmp_path):
    x = np.ones(40, np.float32)
    source, _ = compile_with_dump(
        jax.jit(lambda x: x * np.arange(40.0)).lower(x), [x], tmp_path, xla_dump_large_constants=False
    )
    report = check_source(source)
    assert report["verdict"] == "unchecked"
    assert "xla_dump_large_constants" in report["reason"]
