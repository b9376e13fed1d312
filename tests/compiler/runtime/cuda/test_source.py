"""Tests the generated CUDA source and the PTX that NVRTC compiles it to."""

import re

import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.codegen.kernel_emitter import generate_cuda
from passlens.compiler.errors import Declined
from passlens.compiler.profiling.kernel_info import generate_kernel_code, list_kernels
from passlens.compiler.runtime.cuda import nvrtc
from tests.compiler.launches import create_iota_inputs, create_launch_module
from tests.compiler.runtime.cuda.host import TARGETS
from tests.compiler.runtime.cuda.workloads import WORKLOADS
from tests.support import apply_passes

EMPTY = 'extern "C" __global__ void nothing_%d() {}'


def generate_all_kernels(module, target=90):
    return [generate_kernel_code(module, kernel["name"], target) for kernel in list_kernels(module)]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_large_arrays_are_read_16_bytes_at_a_time_with_32_bit_indices(name, dtype):
    lowered = apply_passes(WORKLOADS[name](dtype, 32768, 4096), "optimize,lower")
    assert len(list_kernels(lowered)) == 1 + (name == "column sum")
    for code in (code for target in TARGETS for code in generate_all_kernels(lowered, target)):
        assert code["problem"] is None and code["spill_bytes"] == 0 and 0 < code["registers"] <= 64
        assert set(re.findall(r"ld\.global\.nc\.(\S+)", code["ptx"])) <= {"v4.f32", "v4.u32", "v4.b32"}
        assert "ld.global.nc.v4" in code["ptx"] and "long long" not in code["source"]


@pytest.mark.parametrize("columns", [128, 4096, 4099])
def test_softmax_keeps_its_row_in_registers_and_takes_one_reciprocal(columns):
    (code,) = generate_all_kernels(apply_passes(WORKLOADS["softmax"]("bf16", 32768, columns), "optimize,lower"))
    opcodes = re.findall(r"^\s+([a-z][\w.]+)", code["ptx"], re.MULTILINE)
    load_count, store_count, exp_count, reciprocal_count = (
        sum(opcode.startswith(prefix) for opcode in opcodes) for prefix in ("ld.global", "st.global", "ex2", "rcp")
    )
    assert load_count == store_count and exp_count == load_count * (1 if columns % 8 else 8)
    assert reciprocal_count == 1 and not any(opcode.startswith(("div", "ld.local")) for opcode in opcodes)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_long_row_does_not_spill(dtype):
    (code,) = generate_all_kernels(apply_passes(WORKLOADS["softmax"](dtype, 2048, 32768), "optimize,lower"))
    assert code["spill_bytes"] == 0


def test_size_not_divisible_by_vector_width_has_scalar_epilogue():
    (code,) = generate_all_kernels(apply_passes(WORKLOADS["bias-GELU"]("bf16", 1001, 4099), "optimize,lower"))
    assert sorted(re.findall(r"st\.global\.(\S*?)\.?[ub](\d+)", code["ptx"])) == [("", "16"), ("v4", "32")]


def test_array_over_two_billion_elements_uses_64_bit_indices():
    (code,) = generate_all_kernels(apply_passes(WORKLOADS["bias-GELU"]("f32", 1 << 20, 4096), "optimize,lower"))
    assert re.search(r"const long long index_\d+ = \(long long\)index_\d+ \* 4;", code["source"])


def test_source_has_friendly_names_and_shared_memory_is_reported():
    (code,) = generate_all_kernels(apply_passes(WORKLOADS["softmax"]("f32", 1024, 4096), "optimize,lower"))
    assert code["source"].startswith("// row-max-add-fusion.1: [1024, 1, 1] blocks of [256, 1, 1] threads\n")
    assert "row_max_add_fusion_kernel(" in code["source"] and "const float exp_1 = expf(subtract_1);" in code["source"]
    assert ".target sm_90" in code["ptx"] and code["shared_bytes"] == 2 * 8 * 4


def test_user_text_cannot_inject_code(host, capfd):
    hostile = r"\22); evil(); //\0A#error ??/ %s %n 100%% \5C"
    body = f'%__LINE__.1 = arith.addi %x, %x : i32\n gpu.printf "{hostile} %03d %x\\0A", %__LINE__.1, %t : i32, index'
    module = parse_module(create_launch_module(body, (1, 1, 1)).replace("@main", '@"*/ evil();"'))
    (kernel,) = (generate_cuda(op, (1,) * 6) for op in module.iter_ops() if op.kind == "gpu.launch")
    assert "__LINE__" not in kernel.source and kernel.source.count('"') == 4
    host.gpu.load_kernel(kernel)((1, 1, 1), (1, 1, 1), (create_iota_inputs(1, 1)[0] + 21,))
    assert capfd.readouterr().out == '"); evil(); //\n#error ??/ %s %n 100% \\ 042 0\n'


def test_unsupported_op_is_reported():
    (code,) = generate_all_kernels(parse_module(create_launch_module('"acme.spin"(%x) : (i32) -> ()')))
    assert (code["source"], code["problem"]) == (None, "Passlens does not know the operation 'acme.spin'")


def test_unsupported_target_has_source_but_no_ptx():
    (code,) = generate_all_kernels(
        parse_module(create_launch_module("memref.store %x, %out[%bx, %t] : BUFFER")), target=35
    )
    assert code["source"] and code["ptx"] is None and "does not compile for sm_35" in code["problem"]


def test_nvrtc_error_is_propagated():
    with pytest.raises(Declined, match=r"NVRTC could not compile it: .*undefined"):
        nvrtc.compile_cuda("__global__ void broken() { missing(); }", 90)


def test_disk_cache_is_reused_and_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSLENS_CACHE", str(tmp_path))
    first = nvrtc.compile_cuda(EMPTY % 1, 90)
    (entry,) = (tmp_path / "kernels").iterdir()
    written = entry.stat().st_ino
    nvrtc.compile_cuda.cache_clear()
    assert nvrtc.compile_cuda(EMPTY % 1, 90) == first and entry.stat().st_ino == written
    entry.write_bytes(entry.read_bytes()[:40])
    nvrtc.compile_cuda.cache_clear()
    assert nvrtc.compile_cuda(EMPTY % 1, 90) == first


def test_compilation_succeeds_with_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PASSLENS_CACHE", str(tmp_path / "file"))
    assert "nothing_2" in nvrtc.compile_cuda(EMPTY % 2, 80).ptx


@pytest.mark.parametrize(
    ("operand", "target", "is_affected"), [("p[0] * -1", 90, True), ("p[0] * -1", 80, False), ("p[0]", 90, False)]
)
def test_old_ptxas_does_not_optimize_maximum_of_negation(operand, target, is_affected, monkeypatch):
    source = f'extern "C" __global__ void merge(int* p) {{ p[0] = max(max({operand}, p[1]), p[2]); }}'
    cubins = set()
    for version in ((0, 0), (99, 0)):
        monkeypatch.setattr(nvrtc, "_FIRST_CORRECT_PTXAS", version)
        cubins.add(nvrtc.compile_cuda.__wrapped__(source, target).cubin)
    assert len(cubins) == 1 + is_affected
