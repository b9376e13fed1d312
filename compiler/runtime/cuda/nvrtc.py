"""Compiles CUDA C++ with NVRTC, which needs no GPU, and caches each result on disk."""

import base64
import contextlib
import hashlib
import importlib
import json
import os
import re
import tempfile
from functools import cache, lru_cache
from typing import Any, NamedTuple

from passlens.compiler.cache_directory import get_cache_directory
from passlens.compiler.errors import Declined

# Each operation rounds once, as the evaluator's do, and subnormals are kept.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose")
_FIRST_CORRECT_PTXAS = (13, 5)


class CompiledKernel(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    shared_bytes: int
    spill_bytes: int


@cache
def _load_toolkit() -> tuple[Any, tuple[str, ...]]:
    """Return the NVRTC bindings and the include options for the CUDA headers."""
    try:
        nvrtc, finder = (importlib.import_module(f"cuda.{name}") for name in ("bindings.nvrtc", "pathfinder"))
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Declined("NVRTC is not installed; install the extra 'nvrtc', or 'cuda' on a machine with a GPU") from None
    headers = finder.find_nvidia_header_directory("cudart")
    return nvrtc, (f"--include-path={headers}",) if headers else ()


def _get_program_output(nvrtc: Any, program: Any, output_name: str) -> bytes:
    content = bytearray(getattr(nvrtc, f"nvrtcGet{output_name}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{output_name}")(program, content)
    return bytes(content)


def _run_nvrtc(source: str, target: int, *extra_options: str) -> CompiledKernel:
    nvrtc, includes = _load_toolkit()
    if target not in (supported := nvrtc.nvrtcGetSupportedArchs()[1]):
        raise Declined(
            f"this NVRTC does not compile for sm_{target}, only for sm_{min(supported)} to sm_{max(supported)}"
        )
    options = [option.encode() for option in (f"--gpu-architecture=sm_{target}", *_OPTIONS, *extra_options, *includes)]
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _get_program_output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cause = next((line for line in log.splitlines() if "error" in line), status.name)
            raise Declined(f"NVRTC could not compile it: {cause.strip()}")
        patterns = (r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes spill stores")
        resource_usage = (sum(map(int, re.findall(pattern, log))) for pattern in patterns)
        return CompiledKernel(
            _get_program_output(nvrtc, program, "PTX").rstrip(b"\0").decode(),
            _get_program_output(nvrtc, program, "CUBIN"),
            *resource_usage,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _may_be_miscompiled(ptx: str, target: int) -> bool:
    """From sm_90 on, older versions of ptxas drop an operand's negation when they merge integer minima or maxima."""
    is_affected = target >= 90 and tuple(_load_toolkit()[0].nvrtcVersion()[1:]) < _FIRST_CORRECT_PTXAS
    return is_affected and all(re.search(pattern, ptx) for pattern in (r"\bneg\.s", r"\b(min|max)\.[su]"))


@lru_cache(maxsize=1 << 10)
def compile_cuda(source: str, target: int) -> CompiledKernel:
    """Return `source` compiled for `target`. A corrupt or unwritable disk cache only causes recompilation."""
    key = repr((source, target, _OPTIONS, _FIRST_CORRECT_PTXAS, _load_toolkit()[0].nvrtcVersion()[1:]))
    path = get_cache_directory("kernels") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        ptx, cubin, *resource_usage = json.loads(path.read_bytes())
        return CompiledKernel(ptx, base64.b64decode(cubin), *resource_usage)
    compiled = _run_nvrtc(source, target)
    if _may_be_miscompiled(compiled.ptx, target):
        compiled = _run_nvrtc(source, target, "--ptxas-options=--opt-level=0")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump([compiled.ptx, base64.b64encode(compiled.cubin).decode(), *compiled[2:]], file)
        os.replace(file.name, path)
    return compiled
