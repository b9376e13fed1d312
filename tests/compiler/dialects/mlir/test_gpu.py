"""Kernels, executed with their threads as an array axis."""

import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.interpreter.devices import Platform
from tests.compiler.launches import (
    COUNT_HALVINGS,
    REVERSE_IN_SHARED_MEMORY,
    SHARED,
    SHUFFLE,
    create_iota_inputs,
    create_launch_module,
)
from tests.support import evaluate_module

ONLY_BELOW_THREE = """%three = arith.constant 3 : index
    %early = arith.cmpi ult, {}, %three : index
    scf.if %early {{
      {}
    }}"""
NEXT_ELEMENT = """%next = arith.addi %t, %one : index
    %neighbour.1 = memref.load %in[%bx, %next] : BUFFER
    memref.store %neighbour.1, %out[%bx, %t] : BUFFER"""


def get_fault_reason(source, *shape):
    missing = execute_module(parse_module(source), Platform(), create_iota_inputs(*shape)).missing
    assert missing is None or missing.is_fault
    return missing and missing.reason


def test_out_of_bounds_load_reports_instruction_and_thread():
    assert get_fault_reason(create_launch_module(NEXT_ELEMENT, (2, 2, 2), 3), 3, 8) == (
        "neighbour.1 in kernel.1 is out of bounds in thread (1, 1, 1) of block (0, 0, 0): "
        "the index is [0, 8], and the shape [3, 8]"
    )


def test_negative_store_index_is_out_of_bounds():
    body = "%before = arith.subi %t, %bx : index\n memref.store %x, %out[%bx, %before] : BUFFER"
    fault = get_fault_reason(create_launch_module(body, blocks=2), 2, 4)
    assert fault.startswith("store.1 in kernel.1 is out of bounds in thread (0, 0, 0) of block (1, 0, 0)")


def test_shared_memory_access_is_bounds_checked():
    source = create_launch_module(REVERSE_IN_SHARED_MEMORY, (41, 1, 1), memory=f"workgroup(%tile: {SHARED})")
    assert "out of bounds in thread (40, 0, 0)" in get_fault_reason(source, 1, 41)


def test_masked_thread_is_not_bounds_checked():
    (output,) = evaluate_module(
        create_launch_module(ONLY_BELOW_THREE.format("%t", NEXT_ELEMENT)), *create_iota_inputs(1, 4)
    )
    assert output.tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize(
    ("body", "name"),
    [("gpu.barrier", "barrier.1"), ("%sum.1 = gpu.all_reduce add %x uniform {} : (i32) -> (i32)", "sum.1")],
)
def test_divergent_barrier_reports_instruction_and_thread(body, name):
    assert get_fault_reason(create_launch_module(ONLY_BELOW_THREE.format("%t", body), (2, 2, 1)), 1, 4) == (
        f"{name} in kernel.1 is divergent: thread (1, 1, 0) of block (0, 0, 0) does not reach it, and others do"
    )


def test_barrier_skipped_by_entire_blocks_is_not_divergent():
    assert get_fault_reason(create_launch_module(ONLY_BELOW_THREE.format("%bx", "gpu.barrier"), blocks=5), 5, 4) is None


def test_non_uniform_all_reduce_combines_active_threads():
    body = "%sum = gpu.all_reduce add %x {} : (i32) -> (i32)\n memref.store %sum, %out[%bx, %t] : BUFFER"
    (output,) = evaluate_module(
        create_launch_module(ONLY_BELOW_THREE.format("%t", body), blocks=2), *create_iota_inputs(2, 4)
    )
    assert output.tolist() == [[3, 3, 3, 0], [15, 15, 15, 0]]


def test_oversized_block_is_fault():
    assert "a block holds 1 to 1024" in get_fault_reason(create_launch_module("", (33, 32, 1)), 1, 33 * 32)


def test_each_block_has_its_own_shared_memory():
    x, zeros = create_iota_inputs(3, 40)
    source = create_launch_module(REVERSE_IN_SHARED_MEMORY, (10, 4, 1), 3, memory=f"workgroup(%tile: {SHARED})")
    np.testing.assert_array_equal(*evaluate_module(source, x, zeros), x[:, ::-1])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("down", [1, 2, 3, -1]), ("up", [-1, 0, 1, 2]), ("xor", [1, 0, 3, 2]), ("idx", [1, 1, 1, 1])],
)
def test_shuffle_returns_source_lane_validity(mode, expected):
    (output,) = evaluate_module(
        create_launch_module(SHUFFLE.format(mode=mode, offset=1, width=4)), *create_iota_inputs(1, 4)
    )
    assert output.tolist() == [expected]


def test_shuffles_stay_within_a_warp():
    (output,) = evaluate_module(
        create_launch_module(SHUFFLE.format(mode="idx", offset=2, width=32), (8, 8, 1)), *create_iota_inputs(1, 64)
    )
    assert output.tolist() == [[2] * 32 + [34] * 32]


def test_loop_trip_count_differs_by_thread():
    (output,) = evaluate_module(create_launch_module(COUNT_HALVINGS, (9, 1, 1)), *create_iota_inputs(1, 9))
    assert output.tolist() == [[n.bit_length() for n in range(9)]]


def test_large_grid_runs_in_batches():
    x, zeros = create_iota_inputs(300, 1000)
    source = create_launch_module("memref.store %x, %out[%bx, %t] : BUFFER", (1000, 1, 1), 300)
    np.testing.assert_array_equal(*evaluate_module(source, x, zeros), x)
