"""Compiles and runs a JAX function with dumping on."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from passlens.app.cli.recording.in_process import get_dump_options, record_compilations
from passlens.app.cli.recording.jax_hook import TRACEBACK_LIMIT, drop_static_arguments
from passlens.compiler.api import InputError
from passlens.compiler.api.tracing import Report

_OUTPUT = re.compile(r"\boutput (\d+)\b")


class _StaticLeaf:
    """A pytree node without children, which takes `value` past `jax.jit`."""

    def __init__(self, value: object) -> None:
        self.value = value


@functools.cache
def _prepare_jax() -> None:
    # Otherwise this package would be the source line of a function such as `jnp.sin`.
    importlib.import_module("jax._src.source_info_util").register_exclusion(str(Path(__file__).parent) + os.sep)
    importlib.import_module("jax").tree_util.register_static(_StaticLeaf)


def _jit_with_static_leaves(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return `function` jitted, and `args` and `kwargs` for it. Leaves that are not arrays or numbers are static."""
    jax = importlib.import_module("jax")

    def wrap_leaf(leaf: object) -> object:
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
        return leaf if is_array or type(leaf) in (int, float, complex) else _StaticLeaf(leaf)

    @functools.wraps(function, updated=())
    def call_function(*args: Any, **kwargs: Any) -> Any:
        def is_static(node: object) -> bool:
            return isinstance(node, _StaticLeaf)

        args, kwargs = jax.tree.map(lambda x: x.value if is_static(x) else x, (args, kwargs), is_leaf=is_static)
        return function(*args, **kwargs)

    return jax.jit(call_function), jax.tree.map(wrap_leaf, (args, dict(kwargs)))


def dump_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], directory: Path
) -> list[str]:
    """Run `function(*args, **kwargs)` through XLA, dumping into `directory`, and return each output's pytree path."""
    if not callable(function):
        raise InputError(f"expected a function, not {type(function).__name__}")
    jax = importlib.import_module("jax")
    _prepare_jax()
    jitted: Any = function
    if type(function) is not type(jax.jit(abs)):
        jitted, (args, kwargs) = _jit_with_static_leaves(function, args, kwargs)
    with importlib.import_module("jax._src.config").traceback_in_locations_limit(TRACEBACK_LIMIT):
        lowered = jitted.lower(*args, **kwargs)
    dynamic_args, dynamic_kwargs = drop_static_arguments(jitted, args, dict(kwargs))
    if lowered.donate_argnums:
        dynamic_args, dynamic_kwargs = jax.tree.map(
            lambda x: x.copy() if isinstance(x, jax.Array) else x, (dynamic_args, dynamic_kwargs)
        )
    with record_compilations(directory):
        # The unique directory among the options also bypasses JAX's in-memory cache.
        result = lowered.compile(get_dump_options(directory))(*dynamic_args, **dynamic_kwargs)
    return [f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree_util.tree_leaves_with_path(result)]


def name_outputs(text: str, paths: Sequence[str]) -> str:
    """Return `text`, with its pytree path from `paths` after each mention of an output's index."""

    def append_path(match: re.Match[str]) -> str:
        path = paths[int(match[1])] if int(match[1]) < len(paths) else "result"
        return match[0] if path == "result" else f"{match[0]} ({path})"

    return _OUTPUT.sub(append_path, text)


def name_report_outputs(report: Report, paths: Sequence[str]) -> Report:
    """Return `report`, with the outputs that its reason and notes mention named by `paths`."""
    steps = tuple(replace(step, note=step.note and name_outputs(step.note, paths)) for step in report.steps)
    return replace(report, reason=name_outputs(report.reason, paths), steps=steps)
