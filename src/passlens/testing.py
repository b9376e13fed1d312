"""Assertions for users' own tests."""

from collections.abc import Callable
from typing import Any

from .python_api import trace_function
from .reports import Report


def assert_agrees(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Return `trace_function(function, *args, **kwargs)`. Raise AssertionError unless its verdict is `agrees`."""
    __tracebackhide__ = True
    report = trace_function(function, *args, **kwargs)
    if report.verdict != "agrees":
        raise AssertionError(str(report))
    return report
