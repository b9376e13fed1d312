"""Passlens: a pass-by-pass debugger for GPU tensor compilers."""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "compiler.api": ("InputError", "Limits", "PasslensError"),
    "compiler.api.comparison": ("Comparison",),
    "compiler.api.tracing": ("FindingReport", "StepReport"),
    "python_api": ("compare", "trace", "trace_all", "trace_function"),
    "reports": ("Report",),
}
__all__ = [
    "Comparison",
    "FindingReport",
    "InputError",
    "Limits",
    "PasslensError",
    "Report",
    "StepReport",
    "compare",
    "testing",
    "trace",
    "trace_all",
    "trace_function",
]

if TYPE_CHECKING:
    from passlens import testing
    from passlens.compiler.api import InputError, Limits, PasslensError
    from passlens.compiler.api.comparison import Comparison
    from passlens.compiler.api.tracing import FindingReport, StepReport
    from passlens.python_api import compare, trace, trace_all, trace_function
    from passlens.reports import Report
else:

    def __getattr__(name):
        """Import the compiler on first use of a public name, so that `import passlens` is instant."""
        if name == "testing":
            return import_module("passlens.testing")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"passlens.{module}"), name)
        raise AttributeError(f"module 'passlens' has no attribute '{name}'")

    def __dir__():
        return sorted({*globals(), *__all__})
