import numpy as np
import pytest

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.dialects.distributed.annotations import parse_sharding
from passlens.compiler.dialects.distributed.tiling import Mesh, Tiling
from tests.compiler.dialects.helpers import build_mlir_main, evaluate_to_lists, execute_text

ADD = "({ ^bb0(%a: i32[], %b: i32[]): %s = stablehlo.add %a, %b : i32[] stablehlo.return %s : i32[] })"
PAIR = "replica_groups = dense<[[1, 0]]> : i64[1,2]"
CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>"
INPUTS = np.int32([[1, 2], [10, 20], [100, 200], [1000, 2000]])


def build_grid_module(body, size):
    """Return a module in which 2 replicas of 2 partitions run `body`, which computes `%r` from `%x`."""
    result = f"i32[{size}]"
    results = ", ".join([result] * 4)
    return build_mlir_main(
        f"""%r:4 = "interpreter.run_parallel"(%0, %1, %2, %3) {{programs = [[@f, @f], [@f, @f]]}}
          : (i32[2], i32[2], i32[2], i32[2]) -> ({results})
        return %r#0, %r#1, %r#2, %r#3 : {results}""",
        ", ".join(f"%{n}: i32[2]" for n in range(4)),
        f"func.func private @f(%x: i32[2]) -> {result} {{\n{body}\nreturn %r : {result} }}",
    )


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (f'all_reduce"(%x) {ADD} {{{PAIR}}}', [[101, 202], [1010, 2020]] * 2),
        (f'all_reduce"(%x) {ADD} {{{PAIR}, {CHANNEL}}}', [[1111, 2222]] * 4),
        (
            f'all_reduce"(%x) {ADD} {{replica_groups = dense<[[0, 3], [1, 2]]> : i64[2,2], {CHANNEL}, '
            "use_global_device_ids}",
            [[1001, 2002], [110, 220], [110, 220], [1001, 2002]],
        ),
        (f'all_gather"(%x) {{{PAIR}, all_gather_dim = 0}}', [[100, 200, 1, 2], [1000, 2000, 10, 20]] * 2),
        (f'reduce_scatter"(%x) {ADD} {{{PAIR}, scatter_dimension = 0}}', [[202], [2020], [101], [1010]]),
        (
            f'all_to_all"(%x) {{{PAIR}, {CHANNEL}, split_dimension = 0, concat_dimension = 0, split_count = 2}}',
            [[20, 2], [10, 1], [2000, 200], [1000, 100]],
        ),
        (f'collective_broadcast"(%x) {{{PAIR}}}', [[100, 200], [1000, 2000]] * 2),
        (
            'collective_permute"(%x) {source_target_pairs = dense<[[0, 1]]> : i64[1,2]}',
            [[0, 0]] * 2 + [[1, 2], [10, 20]],
        ),
        (f'cross-replica-sum"(%x) {{{PAIR}}}', [[101, 202], [1010, 2020]] * 2),
    ],
    ids=lambda value: value.partition('"')[0] if isinstance(value, str) else "",
)
def test_collective_returns_expected_values_on_each_process(operation, expected, platform):
    text = build_grid_module(f'%r = "stablehlo.{operation} : (i32[2]) -> i32[{len(expected[0])}]', len(expected[0]))
    assert evaluate_to_lists(format_module(parse_module(text)), *INPUTS, platform=platform) == expected


def test_replica_and_partition_ids_differ_by_process(platform):
    body = """%replica = stablehlo.replica_id : ui32[]
      %partition = stablehlo.partition_id : ui32[]
      %a = stablehlo.reshape %replica : (ui32[]) -> ui32[1]
      %b = stablehlo.reshape %partition : (ui32[]) -> ui32[1]
      %both = stablehlo.concatenate %a, %b, dim = 0 : (ui32[1], ui32[1]) -> ui32[2]
      %r = stablehlo.convert %both : (ui32[2]) -> i32[2]"""
    assert evaluate_to_lists(build_grid_module(body, 2), *INPUTS, platform=platform) == [[0, 0], [0, 1], [1, 0], [1, 1]]


def build_transfer_module(*programs):
    token, route = "!stablehlo.token", f"{{{CHANNEL}}}"
    return build_mlir_main(
        f"""%r:2 = "interpreter.run_parallel"() {{programs = [[@{programs[0]}], [@{programs[1]}]], infeed = [@feed]}}
          : () -> (i32[], i32[])
        return %r#0, %r#1 : i32[], i32[]""",
        rest=f"""func.func private @feed() -> i32[] {{ %c = stablehlo.constant dense<7> : i32[] return %c : i32[] }}
        func.func private @sender() -> i32[] {{
          %t = stablehlo.after_all : {token}
          %x:2 = "stablehlo.infeed"(%t) : ({token}) -> (i32[], {token})
          %y = stablehlo.negate %x#0 : i32[]
          %u = "stablehlo.send"(%y, %x#1) {route} : (i32[], {token}) -> {token}
          %v = "stablehlo.outfeed"(%y, %u) : (i32[], {token}) -> {token}
          return %x#0 : i32[] }}
        func.func private @receiver() -> i32[] {{
          %t = stablehlo.create_token : {token}
          %x:2 = "stablehlo.recv"(%t) {route} : ({token}) -> (i32[], {token})
          return %x#0 : i32[] }}""",
    )


def test_recv_blocks_until_send(platform):
    assert evaluate_to_lists(build_transfer_module("receiver", "sender"), platform=platform) == [-7, 7]


def test_deadlock_is_reported_as_fault():
    missing = execute_text(build_transfer_module("receiver", "receiver")).missing
    assert missing.is_fault and "deadlocks" in missing.reason


def test_mesh_groups_follow_axes():
    mesh = Mesh.from_text("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0))")
    assert mesh.compute_groups("'b'").tolist() == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert mesh.compute_groups("'b','a':(2)2").tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    "text",
    [
        "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}",
        "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}",
        "{mesh['x'=2,'y'=2], [{'y'}, {}]}",
        "{mesh['x'=4], device_ids=(0,2,1,3), [{'x':(1)2}, {}]}",
    ],
)
def test_sharding_syntaxes_parse_to_same_tiling(text):
    assert parse_sharding(text).get_tiling(2, 4) == Tiling((2, 1), (0, 1, 0, 1))


NAMED_MESHES = """
sdy.mesh @grid = <["x"=4, "y"=2]>
sdy.mesh @reversed = <["x"=4], device_ids=[3, 2, 1, 0]>
"sdy.mesh"() <{mesh = #sdy.mesh<["x"=2, "y"=2]>, sym_name = "generic"}> : () -> ()
"""
INLINE_MESH = '#stablehlo.mesh<axes=[<name = "x", size = 4>], device_ids=dense<[3, 2, 1, 0]> : tensor<4xi64>>'


def format_all_reduce_over(mesh, axes):
    references = ", ".join(f"#stablehlo.axis_ref<name = {axis}>" for axis in axes)
    groups = f"#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [{references}]>"
    body = f'%r = "stablehlo.all_reduce"(%x) {ADD} {{replica_groups = {groups}}} : (i32[2]) -> i32[2]'
    return build_mlir_main(f"{body}\nreturn %r : i32[2]", "%x: i32[2]") + NAMED_MESHES


@pytest.mark.parametrize(
    ("mesh", "axes", "expected"),
    [
        ("@grid", ['"y"'], ((0, 1), (2, 3), (4, 5), (6, 7))),
        ("@grid", ['"y"', '"x"'], ((0, 2, 4, 6, 1, 3, 5, 7),)),
        ("@grid", ['"x", sub_axis_info = (1)2'], ((0, 4), (1, 5), (2, 6), (3, 7))),
        ("@reversed", ['"x"'], ((3, 2, 1, 0),)),
        ("@generic", ['"x"'], ((0, 2), (1, 3))),
        (INLINE_MESH, ['"x", sub_axis_info = (2)2'], ((3, 2), (1, 0))),
    ],
)
def test_mesh_axes_replica_groups_are_resolved_and_survive_printing(mesh, axes, expected):
    module = parse_module(format_all_reduce_over(mesh, axes))
    for parsed in (module, parse_module(format_module(module))):
        assert parsed.entries[0].body.ops[0].attrs["replica_groups"] == expected


def test_replica_groups_over_an_undefined_mesh_are_not_executed():
    assert "'replica_groups'" in execute_text(format_all_reduce_over("@undefined", ['"x"'])).missing.reason
