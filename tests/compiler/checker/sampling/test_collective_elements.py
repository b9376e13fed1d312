"""Each collective gives the same elements when they are requested by index as when all devices run in lock step."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from tests.compiler.checker.sampling.test_element_evaluator import assert_elements_match
from tests.compiler.snapshots import SUM
from tests.support import evaluate_module

GLOBAL = "channel_id=1, use_global_device_ids=true"
GROUPS = "replica_groups={{4,0,2},{1,5,3}}"


def build_legalized(lines, header="replica_count=2, num_partitions=3", type="f32[3,6]", others=""):
    body = "\n  ".join((f"x = {type} parameter(0)", *lines[:-1], f"ROOT {lines[-1]}"))
    text = f"HloModule m, {header}\n{SUM}{others}ENTRY main_spmd {{\n  {body}\n}}\n"
    return SpmdNormalizer().normalize_module(parse_module(text))


@pytest.mark.parametrize(
    "lines",
    [
        [f"r = f32[3,6] all-reduce(x), {GROUPS}, {GLOBAL}, to_apply=sum"],
        [f"r = f32[3,6] all-reduce(x), replica_groups={{{{4}},{{0,1,5,3,2}}}}, {GLOBAL}, to_apply=sum"],
        ["r = f32[3,6] all-reduce(x), replica_groups={}, to_apply=sum"],
        ["r = f32[3,6] all-reduce(x), replica_groups={{0},{1}}, channel_id=1, to_apply=sum"],
        [f"r = f32[3,2] reduce-scatter(x), {GROUPS}, {GLOBAL}, dimensions={{1}}, to_apply=sum"],
        [f"r = f32[9,6] all-gather(x), {GROUPS}, {GLOBAL}, dimensions={{0}}"],
        ["r = f32[3,6] all-to-all(x), replica_groups={{2,0,1}}, channel_id=1, dimensions={1}"],
        ["y = f32[3,6] negate(x)", "r = (f32[3,6], f32[3,6]) all-to-all(x, y), replica_groups={{1,0}}"],
        [
            "y = f32[3,6] negate(x)",
            "starts = s32[4] constant({1, 0, 2, 0})",
            "sizes = s32[4] constant({2, 0, 1, 1})",
            "id = u32[] replica-id()",
            "ids = u32[4] broadcast(id), dimensions={}",
            "offsets = s32[4] convert(ids)",
            "r = f32[3,6] ragged-all-to-all(x, y, starts, sizes, offsets, sizes), replica_groups={{1,0}}",
        ],
        ["r = f32[3,6] collective-broadcast(x), replica_groups={{2,0}}, channel_id=1"],
        [f"r = f32[3,6] collective-reduce(x), {GROUPS}, {GLOBAL}, to_apply=sum"],
        ["r = f32[3,6] collective-permute(x), source_target_pairs={{0,2},{2,1}}, channel_id=1"],
        ["a = u32[] partition-id()", "b = u32[] replica-id()", "r = (u32[], u32[]) tuple(a, b)"],
    ],
    ids=lambda lines: lines[-1].partition("(x")[0].rpartition(" ")[2],
)
def test_collective(lines):
    assert_elements_match(format_module(build_legalized(lines)))


@given(
    st.permutations(range(12)), st.sampled_from([(2, 3, 2), (1, 4, 3), (6, 2, 1)]), st.integers(1, 9), st.integers(1, 9)
)
def test_blocks_reassemble_to_global_array(order, counts, height, width):
    sharding = (
        f"sharding={{devices={str(list(counts)).replace(' ', '')}{','.join(map(str, order))} last_tile_dim_replicate}}"
    )
    normalizer, x = SpmdNormalizer(), np.arange(height * width, dtype=np.float32).reshape(height, width)
    for name, shape in (("main", x.shape), ("main_spmd", (-(-height // counts[0]), -(-width // counts[1])))):
        type = f"f32[{shape[0]},{shape[1]}]"
        body = f"x = {type} parameter(0), {sharding}\nROOT r = {type} negate(x), {sharding}"
        module = normalizer.normalize_module(
            parse_module(f"HloModule m, num_partitions=12\nENTRY {name} {{\n{body}\n}}")
        )
    np.testing.assert_array_equal(evaluate_module(module, x)[0], -x)
    if counts[2] == 1:  # otherwise an element depends on the device that reads it
        assert_elements_match(format_module(module))


def test_devices_take_different_branches():
    branches = "".join(
        f"{name} {{\n  p = f32[2] parameter(0)\n  ROOT q = f32[2] {operation}\n}}\n"
        for name, operation in (
            ("first", "negate(p)"),
            ("others", f"all-reduce(p), replica_groups={{{{0}},{{1,2}}}}, {GLOBAL}, to_apply=sum"),
        )
    )
    lines = "id = u32[] partition-id()", "n = s32[] convert(id)"
    lines += ("r = f32[2] conditional(n, x, x), branch_computations={first, others}",)
    module = build_legalized(lines, "num_partitions=3", "f32[2]", branches)
    assert evaluate_module(module, np.float32([[1, 2], [3, 4], [5, 6]]))[0].tolist() == [[-1, -2], [8, 10], [8, 10]]
