"""Tests that use `platform` run twice: on a GPU emulated with g++ and NumPy and, marked `gpu`, on a real one."""

import importlib.util
import shutil
import sys

import pytest

from passlens.compiler.errors import InputError
from passlens.compiler.runtime.interpreter.devices import CPU, Platform, open_platform
from tests.compiler.runtime.cuda import libraries
from tests.compiler.runtime.cuda.host import HostGpu


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def nvrtc(scratch, monkeypatch):
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("nvmath")):
        pytest.skip("needs NVRTC and nvmath-python, which the extra 'dev' has")
    monkeypatch.setenv("PASSLENS_CACHE", str(scratch))


@pytest.fixture
def cublas(monkeypatch):
    return libraries.CublasLt(monkeypatch)


@pytest.fixture
def host(scratch, cublas, monkeypatch, capfd):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    monkeypatch.setitem(sys.modules, "cudnn", libraries.CUDNN)
    yield Platform(CPU, 90, HostGpu(scratch))
    assert "runtime error" not in capfd.readouterr().err, "a kernel has undefined behavior"


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param == "host":
        return request.getfixturevalue("host")
    try:
        return open_platform("cuda")
    except InputError as error:
        pytest.skip(str(error))
