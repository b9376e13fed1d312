import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from passlens.compiler.ir.names import ValueReference
from tests.compiler.dialects.helpers import build_hlo_entry, evaluate_to_lists
from tests.support import evaluate_module

SUM = "sum {\n  a = s32[] parameter(0)\n  b = s32[] parameter(1)\n  ROOT s = s32[] add(a, b)\n}\n"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    pytest.importorskip("jax")
    directory = tmp_path_factory.mktemp("sharded")
    subprocess.run([sys.executable, Path(__file__).with_name("sharded_programs.py"), directory], check=True)
    return directory


@pytest.mark.parametrize("name", ["shard_automatically", "shard_manually", "shard_in_loop"])
def test_every_snapshot_matches_xla_global_arrays(sharded, name):
    x, w, *outputs = np.load(sharded / f"{name}.npz").values()
    patterns = ("*before_optimizations.txt", "*.after_*.before_*.txt", "*cpu_after_optimizations.txt")
    files = [sharded / f"{name}.mlir", *(file for p in patterns for file in sorted((sharded / name).glob(p)))]
    normalizer, texts = SpmdNormalizer(), dict.fromkeys(file.read_text() for file in files)
    assert sum("_spmd (" in text for text in texts) > 5
    for text in texts:
        for actual, expected in zip(
            evaluate_module(normalizer.normalize_module(parse_module(text)), x, w), outputs, strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max(), strict=True)
        assert not normalizer.has_new_signature


def test_replicas_get_leading_device_axis():
    lines = "x = s32[2] parameter(0)", "r = s32[2] all-reduce(x), replica_groups={{0,2},{1}}, to_apply=sum"
    module = SpmdNormalizer().normalize_module(
        parse_module(f"HloModule m, replica_count=3\n{SUM}{build_hlo_entry(*lines)}")
    )
    assert evaluate_to_lists(module, np.int32([[1, 2], [3, 4], [5, 6]])) == [[[6, 8], [3, 4], [6, 8]]]
    assert {"x", "r"} == {ValueReference.from_name(op.name).instruction for op in module.entries[0].body.ops}


def test_unknown_output_sharding_changes_signature():
    def build_snapshot(size, name):
        lines = f"x = s32[{size}] parameter(0), sharding={{devices=[2]1,0}}", f"r = s32[{size}] negate(x)"
        return parse_module("HloModule m, num_partitions=2\n" + build_hlo_entry(*lines).replace("main", name))

    normalizer, unpartitioned = SpmdNormalizer(), build_snapshot(3, "main")
    assert normalizer.normalize_module(unpartitioned) is unpartitioned
    assert evaluate_to_lists(normalizer.normalize_module(build_snapshot(2, "main_spmd")), np.int32([1, 2, 3])) == [
        [[-3, 0], [-1, -2]]
    ]
    assert normalizer.has_new_signature
