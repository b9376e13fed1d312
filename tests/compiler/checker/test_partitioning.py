"""Verdicts on multi-device snapshots: across the partitioner, and on passes that rewrite collectives."""

import re

import numpy as np
import pytest

from passlens.app.views.inspector import format_attributes
from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from passlens.compiler.dialects.distributed.process_grid import count_devices
from passlens.compiler.driver.reducer.reproducer import reduce_divergence
from passlens.compiler.importers.matching import infer_lineage
from passlens.compiler.runtime.execution.value_capture import capture_value
from tests.compiler.snapshots import SUM, check_snapshots, trace_snapshots
from tests.support import WITHOUT_TF32, evaluate_module

SIZES = pytest.mark.parametrize(
    ("devices", "block"), [(4, 3), (8, 1 << 20), (256, 1 << 20)], ids=["small", "large", "256 devices"]
)


def build_snapshot(devices, *lines, is_partitioned=True, others=""):
    name, body = "main_spmd" if is_partitioned else "main", "\n  ".join((*lines[:-1], f"ROOT {lines[-1]}"))
    return f"HloModule m, num_partitions={devices}\n{SUM}{others}ENTRY {name} {{\n  {body}\n}}\n"


def format_groups(devices, is_transposed=False):
    """Return the two rows of a mesh of 2 by `devices // 2` as groups or, if `is_transposed`, its columns."""
    half = devices // 2
    groups = f"[{half},2]<=[2,{half}]T(1,0)" if is_transposed else f"[2,{half}]<=[{devices}]"
    return f"channel_id=1, replica_groups={groups}, use_global_device_ids=true"


def assert_agrees(*snapshots):
    report = check_snapshots(*snapshots)
    assert report["verdict"] == "agrees", report["reason"]
    assert {step["check"] for step in report["steps"]} <= {"agrees", "drifts"}
    return report


def assert_last_diverges(*snapshots):
    report = check_snapshots(*snapshots)
    assert report["verdict"] == "diverges", report["reason"]
    assert report["first_divergence"]["step"] == len(snapshots) - 1
    return report


def build_matmul(devices, block, collective=None):
    """Return a product whose rows are split in two and whose contraction is split, before and after partitioning."""
    half, contraction = devices // 2, "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    shardings = (
        f"sharding={{devices=[2,{half}]<=[{devices}]}}",
        f"sharding={{devices=[{half},1,2]<=[2,{half}]T(1,0) last_tile_dim_replicate}}",
        f"sharding={{devices=[2,1,{half}]<=[{devices}] last_tile_dim_replicate}}",
    )
    before = build_snapshot(
        devices,
        f"x = f32[{2 * block},{half * 3}] parameter(0), {shardings[0]}",
        f"w = f32[{half * 3},{block}] parameter(1), {shardings[1]}",
        f"y = f32[{2 * block},{block}] dot(x, w), {contraction}, {shardings[2]}",
        f"r = f32[{2 * block},{block}] sine(y), {shardings[2]}",
        is_partitioned=False,
    )
    type, collective = f"f32[{block},{block}]", collective or f"all-reduce(d), {format_groups(devices)}, to_apply=sum"
    lines = f"p = f32[{block},3] parameter(0), {shardings[0]}", f"q = f32[3,{block}] parameter(1), {shardings[1]}"
    lines += f"d = {type} dot(p, q), {contraction}", f"s = {type} {collective}", f"t = {type} sine(s)"
    return before, build_snapshot(devices, *lines)


@SIZES
def test_partitioned_contraction_agrees(devices, block):
    report = assert_agrees(*build_matmul(devices, block))
    assert report["steps"][1]["method"] == ("full" if block == 3 else "sampled")


@SIZES
def test_dropped_all_reduce_diverges(devices, block):
    assert assert_last_diverges(*build_matmul(devices, block, "copy(d)"))["first_divergence"]["instruction"] == "d"


@SIZES
def test_all_reduce_over_wrong_axis_diverges(devices, block):
    report = assert_last_diverges(
        *build_matmul(devices, block, f"all-reduce(d), {format_groups(devices, True)}, to_apply=sum")
    )
    assert report["first_divergence"]["instruction"] == "s" and "on device" in report["reason"]


def build_roll(devices, block, last_target=0):
    """Return a rotation by one element before and after partitioning, where the last device sends to `last_target`."""
    size, sharding = devices * block, f"sharding={{devices=[{devices}]<=[{devices}]}}"
    pairs = [(n, n + 1) for n in range(devices - 1)] + [(devices - 1, last_target)] * (last_target is not None)
    route = "source_target_pairs={" + ",".join(f"{{{a},{b}}}" for a, b in pairs) + "}"

    def list_lines(size, annotation, halo):
        return (
            f"x = f32[{size}] parameter(0), {sharding}",
            f"head = f32[{size - 1}] slice(x), slice={{[0:{size - 1}]}}",
            f"tail = f32[1] slice(x), slice={{[{size - 1}:{size}]}}",
            f"halo = f32[1] {halo}",
            f"r = f32[{size}] concatenate(halo, head), dimensions={{0}}{annotation}",
        )

    before = build_snapshot(devices, *list_lines(size, f", {sharding}", "copy(tail)"), is_partitioned=False)
    return before, build_snapshot(devices, *list_lines(block, "", f"collective-permute(tail), channel_id=1, {route}"))


@pytest.mark.parametrize(("devices", "block"), [(4, 3), (256, 1 << 26)])
def test_fault_in_one_halo_element_diverges(devices, block):
    assert_agrees(*build_roll(devices, block))
    assert_last_diverges(*build_roll(devices, block, None))


@pytest.mark.parametrize("block", [3, 1 << 36])
def test_unmasked_padding_of_uneven_shard_diverges(block):
    size, sharding, zero = 4 * block - 1, "sharding={devices=[4]<=[4]}", "zero = f32[] constant(0)"
    before = build_snapshot(
        4,
        f"x = f32[{size}] parameter(0), {sharding}",
        f"e = f32[{size}] exponential(x), {sharding}",
        zero,
        "r = f32[] reduce(e, zero), dimensions={0}, to_apply=sum",
        is_partitioned=False,
    )

    def build_partitioned(operand):
        return build_snapshot(
            4,
            f"p = f32[{block}] parameter(0), {sharding}",
            f"f = f32[{block}] exponential(p)",
            "id = u32[] partition-id()",
            f"counts = s64[4] constant({{{block}, {block}, {block}, {block - 1}}})",
            "row = s64[1] dynamic-slice(counts, id), dynamic_slice_sizes={1}",
            "count = s64[] reshape(row)",
            f"limit = s64[{block}] broadcast(count), dimensions={{}}",
            f"position = s64[{block}] iota(), iota_dimension=0",
            f"mask = pred[{block}] compare(position, limit), direction=LT",
            zero,
            f"zeros = f32[{block}] broadcast(zero), dimensions={{}}",
            f"masked = f32[{block}] select(mask, f, zeros)",
            f"partial = f32[] reduce({operand}, zero), dimensions={{0}}, to_apply=sum",
            "s = f32[] all-reduce(partial), channel_id=1, replica_groups={{0}}, to_apply=sum",
        )

    assert_agrees(before, build_partitioned("masked"))
    assert_last_diverges(before, build_partitioned("f"))


def test_dropped_all_reduce_in_one_of_two_equal_sums_diverges():
    size, sharding, zero = 1 << 36, "sharding={devices=[4]<=[4]}", "zero = f32[] constant(0)"

    def build_sums(size, finish, is_partitioned):
        lines = [f"x = f32[{size}] parameter(0), {sharding}", zero]
        for name, collective in zip("ab", finish):
            lines += [f'{name}0 = f32[] reduce(x, zero), dimensions={{0}}, to_apply=sum, metadata={{op_name="sum"}}']
            lines += [f'{name} = f32[] {collective.replace("X", name + "0")}, metadata={{op_name="sum"}}']
        lines += ["s = f32[] sine(a)", "c = f32[] cosine(b)", "r = f32[] subtract(s, c)"]
        return build_snapshot(4, *lines, is_partitioned=is_partitioned)

    total = "all-reduce(X), channel_id=1, replica_groups={{0}}, to_apply=sum"
    before = build_sums(size, ["copy(X)"] * 2, False)
    assert_agrees(before, build_sums(size // 4, [total, total], True))
    report = assert_last_diverges(before, build_sums(size // 4, [total, "copy(X)"], True))
    assert report["first_divergence"]["instruction"] in ("a0", "b0")


def build_reductions(devices, block, *lines, others=""):
    type, sharding = f"f32[{devices},{block}]", f"sharding={{devices=[{devices},1]<=[{devices}]}}"
    lines = (f"x = TYPE parameter(0), {sharding}", f"y = TYPE parameter(1), {sharding}", *lines)
    text = build_snapshot(devices, *lines, others=others).replace("TYPE", type)
    text = text.replace("ROWS", f"{format_groups(devices)}, to_apply=sum")
    return text.replace("COLUMNS", f"{format_groups(devices, True)}, to_apply=sum")


SEPARATE = "a = TYPE all-reduce(x), ROWS", "b = TYPE all-reduce(y), ROWS", "r = TYPE add(a, b)"
WRAPPED = "wrapped {\n  p = TYPE parameter(0)\n  ROOT q = TYPE all-reduce(p), ROWS\n}\n"


@pytest.mark.parametrize(
    "lines",
    [
        (
            "both = (TYPE, TYPE) all-reduce(x, y), ROWS",
            "a = TYPE get-tuple-element(both), index=0",
            "b = TYPE get-tuple-element(both), index=1",
        ),
        ("start = TYPE all-reduce-start(x), ROWS", "a = TYPE all-reduce-done(start)", SEPARATE[1]),
        ("start = ((TYPE), TYPE) async-start(x), calls=wrapped", "a = TYPE async-done(start)", SEPARATE[1]),
    ],
    ids=["combined", "start and done", "async-start"],
)
def test_combined_and_asynchronous_collectives_are_structural(lines):
    before, after = (build_reductions(256, 1 << 24, *x, others=WRAPPED) for x in (SEPARATE, (*lines, SEPARATE[2])))
    assert assert_agrees(before, after)["steps"][1]["method"] == "structural"


@SIZES
def test_reassociated_all_reduce(devices, block):
    before, after, wrong = (
        build_reductions(devices, block << 12 * (devices > 4), *lines)
        for lines in (SEPARATE, *(("c = TYPE add(x, y)", f"r = TYPE all-reduce(c), {x}") for x in ("ROWS", "COLUMNS")))
    )
    assert_agrees(before, after)
    assert_last_diverges(before, wrong)


def test_all_reduce_of_replicated_value_becomes_product():
    first = "x = f32[8] parameter(0), sharding={replicated}", "y = f32[8] sine(x)"
    product = "c = f32[] constant(4)", "count = f32[8] broadcast(c), dimensions={}", "r = f32[8] multiply(y, count)"
    before = build_snapshot(8, *first, f"r = f32[8] all-reduce(y), {format_groups(8)}, to_apply=sum")
    assert_agrees(before, build_snapshot(8, *first, *product))
    tiled = (
        text.replace("{replicated}", "{devices=[8]<=[8]}") for text in (before, build_snapshot(8, *first, *product))
    )
    assert_last_diverges(*tiled)


def test_captured_value_has_row_for_each_device():
    normalizer, inputs = SpmdNormalizer(), [np.ones((6, 6), np.float32), np.ones((6, 3), np.float32)]
    module = [normalizer.normalize_module(parse_module(text)) for text in build_matmul(4, 3)][-1]
    assert capture_value(module, "d", WITHOUT_TF32, inputs).arrays[0].tolist() == np.full((4, 3, 3), 3).tolist()


def assert_reproducer_differs(*snapshots):
    reduction = reduce_divergence(trace_snapshots(*snapshots))
    before, after = (evaluate_module(format_module(module), *reduction.inputs)[0] for module in reduction[:2])
    assert reduction.is_reduced and before.shape == after.shape and not np.allclose(before, after)
    assert max(x.size for x in reduction.inputs) <= 1 << 12
    return reduction


@pytest.mark.parametrize(("devices", "expected_count"), [(8, 2), (12, 3), (256, 2)])
def test_reproducer_across_partitioner_has_small_blocks_on_few_devices(devices, expected_count):
    assert count_devices(assert_reproducer_differs(*build_matmul(devices, 1 << 20, "copy(d)")).after) == expected_count


def test_reproducer_keeps_one_group_of_devices():
    before, after = (
        build_reductions(64, 1 << 26, "c = TYPE add(x, y)", f"r = TYPE {collective}")
        for collective in ("all-reduce(c), COLUMNS", "copy(c)")
    )
    assert count_devices(assert_reproducer_differs(before, after).before) == 2


def test_inspector_describes_sharding():
    ops = parse_module(build_matmul(8, 3)[0]).entries[0].body.by_name
    assert format_attributes(ops["x"])["distribution"] == "2 x 4 blocks on 8 devices"
    assert format_attributes(ops["y"])["distribution"] == "2 x 1 blocks on 8 devices, each on 4"


@pytest.mark.parametrize("manual", ["mesh", "devices"])
@pytest.mark.parametrize("block", [3, 1 << 20])
def test_shard_map_over_one_of_two_axes(block, manual):
    """Inside it, an operand that is not split over the other axis is the same along that axis."""
    rows, both = "sharding={devices=[2,1,2]<=[4] last_tile_dim_replicate}", "sharding={devices=[2,2]<=[4]}"
    whole, split = {
        "mesh": [f"sharding={{mesh['a'=2,'b'=2], [{{}}, {{{axis}}}], manual={{'a'}}}}" for axis in ("", "'b'")],
        "devices": [
            "sharding={devices=[1,1,2,2]<=[4] last_tile_dims={manual, replicated}}",
            "sharding={devices=[1,2,2]<=[2,2]T(1,0) last_tile_dims={manual}}",
        ],
    }[manual]
    product = "lhs_contracting_dims={0}, rhs_contracting_dims={0}"
    before = build_snapshot(
        4,
        f"x = f32[10,{block}] parameter(0), {rows}",
        f"w = f32[10,{2 * block}] parameter(1), {both}",
        f'a = f32[5,{block}] custom-call(x), custom_call_target="SPMDFullToShardShape", {whole}',
        f'b = f32[5,{2 * block}] custom-call(w), custom_call_target="SPMDFullToShardShape", {split}',
        f"s = f32[5,{block}] sine(a), {whole}",
        f"y = f32[{block},{2 * block}] dot(s, b), {product}, {split}",
        f'r = f32[{2 * block},{2 * block}] custom-call(y), custom_call_target="SPMDShardToFullShape", {both}',
        is_partitioned=False,
    )

    def build_partitioned(operands):
        parameters = f"p = f32[5,{block}] parameter(0), {rows}", f"q = f32[5,{block}] parameter(1), {both}"
        return build_snapshot(
            4,
            *parameters,
            f"t = f32[5,{block}] sine(p)",
            f"d = f32[{block},{block}] dot({operands}), {product}, {both}",
        )

    assert_agrees(before, build_partitioned("t, q"))
    assert_last_diverges(before, build_partitioned("q, t"))


def test_padding_of_one_value_is_data_to_an_equal_instruction():
    """The first column of a block is both a slice that is padded to two blocks, and a halo."""
    split, size = "sharding={devices=[1,2]<=[2]}", 1 << 30
    before = build_snapshot(
        2,
        f"x = f32[{size},8] parameter(0), {split}",
        f'first = f32[{size},1] slice(x), slice={{[0:{size}], [0:1]}}, {split}, metadata={{op_name="slice"}}',
        f"rest = f32[{size},7] slice(x), slice={{[0:{size}], [1:8]}}, {split}",
        f"s = f32[{size},1] sine(first), {split}",
        f"r = (f32[{size},1], f32[{size},7]) tuple(s, rest), sharding={{{split[9:]}, {split[9:]}}}",
        is_partitioned=False,
    )
    after = build_snapshot(
        2,
        f"p = f32[{size},4] parameter(0), {split}",
        f'head = f32[{size},1] slice(p), slice={{[0:{size}], [0:1]}}, metadata={{op_name="slice"}}',
        f"halo = f32[{size},1] slice(p), slice={{[0:{size}], [0:1]}}",
        f"tail = f32[{size},3] slice(p), slice={{[0:{size}], [1:4]}}",
        f"sent = f32[{size},1] collective-permute(halo), channel_id=1, source_target_pairs={{{{1,0}}}}",
        f"shifted = f32[{size},4] concatenate(tail, sent), dimensions={{1}}",
        f"t = f32[{size},1] sine(head)",
        f"q = (f32[{size},1], f32[{size},4]) tuple(t, shifted), sharding={{{split[9:]}, {split[9:]}}}",
    )
    assert_agrees(before, after)


def test_sum_that_moves_before_an_all_reduce_replaces_it():
    def build_sum(*lines):
        parameters = "x = f32[8] parameter(0)", "y = f32[8] parameter(1)"
        return parse_module(build_snapshot(4, *parameters, *lines))

    options = f"{format_groups(4)}, to_apply=sum"
    reductions = (f"all_{name} = f32[8] all-reduce({name}), {options}" for name in "xy")
    before = build_sum(*reductions, "s = f32[8] add(all_x, all_y)", "r = f32[8] sine(s)")
    after = build_sum("s = f32[8] add(x, y)", f"all_s = f32[8] all-reduce(s), {options}", "r = f32[8] sine(all_s)")
    counterparts = infer_lineage(before, after).compute_counterparts()
    assert counterparts["all_s"] == "s" and "s" not in counterparts


@pytest.mark.parametrize(("step", "verdict"), [(1, "agrees"), (3, "diverges")])
def test_windowed_product(step, verdict):
    """Four devices pass the blocks of an operand around a ring, and each multiplies one in each iteration."""
    size, split = 1 << 16, "sharding={devices=[4,1]<=[4]}"
    block, product = f"f32[{size},{4 * size}]", "lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    whole, state = f"f32[{4 * size},{4 * size}]", f"(u32[], {block}, {block}, {block})"
    parameters = (f"{name} = {whole} parameter({n}), {split}" for n, name in enumerate("xw"))
    before = build_snapshot(4, *parameters, f"y = {whole} dot(x, w), {product}, {split}", is_partitioned=False)
    functions = f"""
        condition {{
          s = {state} parameter(0)
          n = u32[] get-tuple-element(s), index=0
          bound = u32[] constant(4)
          ROOT c = pred[] compare(n, bound), direction=LT
        }}
        body {{
          t = {state} parameter(0)
          i = u32[] get-tuple-element(t), index=0
          a = {block} get-tuple-element(t), index=1
          b = {block} get-tuple-element(t), index=2
          partial = {block} get-tuple-element(t), index=3
          id = u32[] partition-id()
          zero = u32[] constant(0)
          one = u32[] constant(1)
          four = u32[] constant(4)
          size = u32[] constant({size})
          shifted = u32[] add(id, i)
          owner = u32[] remainder(shifted, four)
          offset = u32[] multiply(owner, size)
          d = f32[{size},{size}] dot(a, b), {product}
          updated = {block} dynamic-update-slice(partial, d, zero, offset)
          received = {block} collective-permute(b), channel_id=1, source_target_pairs=PAIRS
          j = u32[] add(i, one)
          ROOT next = {state} tuple(j, a, received, updated)
        }}
    """.replace("PAIRS", "{" + ",".join(f"{{{(n + step) % 4},{n}}}" for n in range(4)) + "}")
    after = build_snapshot(
        4,
        *(f"{name} = {block} parameter({n}), {split}" for n, name in enumerate("pq")),
        "first = u32[] constant(0)",
        f"initial = {state} tuple(first, p, q, p)",
        f"loop = {state} while(initial), condition=condition, body=body",
        f"r = {block} get-tuple-element(loop), index=3, {split}",
        others=functions,
    )
    assert check_snapshots(before, after)["verdict"] == verdict


def test_sharding_in_a_combiner_changes_nothing():
    lines = "x = f32[8] parameter(0)", "z = f32[] constant(0)", "r = f32[] reduce(x, z), dimensions={0}, to_apply=sum"
    before = build_snapshot(4, *lines, is_partitioned=False)
    after = re.sub(r"( add\(.*\))", r"\1, sharding={manual}", before)
    assert after != before and assert_agrees(before, after)["steps"][1]["method"] == "structural"
