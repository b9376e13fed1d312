"""The result of the hazard analyses, and the XLA attributes that they read."""

from typing import NamedTuple

from passlens.compiler.ir import Module, Op
from passlens.compiler.trace.snapshot import Invariant


class Hazard(NamedTuple):
    """A violation of an invariant that XLA's back ends rely on without checking it."""

    invariant: Invariant
    instruction: str
    message: str
    """A clause."""
    is_schedule_dependent: bool = False
    """Whether a scheduler can still avoid it."""
    is_version_dependent: bool = False
    """Whether it occurs only in newer releases of XLA, whose copy insertion also prevents it."""


def get_extra_attribute(owner: Op | Module, name: str) -> str:
    """Return the text of the undeclared attribute `name` of `owner`, or an empty string."""
    return next((text for key, text in owner.extra if key == name), "")


def is_scheduled(module: Module) -> bool:
    """Return whether the instructions of `module` execute in the order of its text."""
    return get_extra_attribute(module, "is_scheduled") == "true"
