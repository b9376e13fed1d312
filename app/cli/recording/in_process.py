"""Dumps the modules that this process compiles, with their first inputs and outputs. It needs no XLA_FLAGS."""

import copy
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from passlens.compiler.api import UNPACKED

from .jax_hook import Recorder


def get_dump_options(directory: Path) -> dict[str, Any]:
    """Return the compiler options that dump every pass of one compilation into `directory`."""
    return {
        "xla_dump_to": str(directory),
        "xla_dump_hlo_pass_re": ".*",
        "xla_dump_hlo_as_text": True,
        "xla_dump_large_constants": True,
    }


@contextmanager
def record_compilations(directory: Path) -> Iterator[None]:
    """Within the context, dump each module that JAX compiles into `directory`, unless it has a directory already."""
    compiler: Any = importlib.import_module("jax._src.compiler")
    executor_type = importlib.import_module("jax._src.interpreters.pxla").ExecuteReplicated
    compile_module = compiler.compile_or_get_cached

    def add_dump_options(argument: Any) -> Any:
        """Return a copy that dumps if `argument` is the compile options, whose position depends on JAX's version."""
        if type(argument).__name__ != "CompileOptions" or "xla_dump_to" in dict(argument.env_option_overrides):
            return argument
        options = copy.deepcopy(argument)
        options.env_option_overrides = list((dict(options.env_option_overrides) | get_dump_options(directory)).items())
        return options

    def compile_with_dump(*args: Any, **kwargs: Any) -> Any:
        return compile_module(*map(add_dump_options, args), **kwargs)

    recorder = Recorder(lambda: str(directory), UNPACKED.value)
    with (
        patch.object(compiler, "compile_or_get_cached", recorder.wrap_compile(compile_with_dump)),
        patch.object(executor_type, "__call__", recorder.wrap_execute(executor_type.__call__)),
        # The persistent cache's key omits the dump options, so a hit would dump nothing.
        patch.object(compiler.compilation_cache, "is_cache_used", return_value=False),
    ):
        yield
