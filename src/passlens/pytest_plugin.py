"""pytest's `--passlens` option. Without it, this module registers no hook and imports nothing more."""

import sys
import warnings
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passlens", action="store_true", help="Check every module that a test compiles with JAX.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("passlens"):
        if not find_spec("jax"):
            raise pytest.UsageError("--passlens checks what JAX compiles, but jax is not installed")
        config.pluginmanager.register(_CompilationChecker())


def _list_faults(directory: Path) -> list[str]:
    """Return the finding of each faulty module dumped in `directory`, and warn of those that are unchecked."""
    from .python_api import trace_all

    reports = trace_all(directory, python=sys.executable) if any(directory.iterdir()) else []
    for report in reports:
        if report.verdict == "unchecked":
            warnings.warn(f"passlens: {report}", stacklevel=1)
    ranked = sorted(reports, key=lambda report: report.rank)
    return [f"passlens: {report}" for report in ranked if report.verdict not in ("agrees", "unchecked")]


def _check_phase() -> Generator[None]:
    from .app.cli.recording.in_process import record_compilations

    with TemporaryDirectory(prefix="passlens-") as name:
        try:
            with record_compilations(Path(name)):
                yield
        except Exception as error:
            # A miscompile may be why the test failed.
            for fault in _list_faults(Path(name)):
                error.add_note(fault)
            raise
        if faults := _list_faults(Path(name)):
            pytest.fail("\n".join(faults), pytrace=False)


class _CompilationChecker:
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        yield from _check_phase()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        yield from _check_phase()
