"""Resource limits. An entry point activates a `Limits` object, and the code under it reads each `Limit.value`."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from .errors import InputError

_BYTE_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1, "GiB": 1 << 30, "MiB": 1 << 20}
_TIME_UNITS = {"h": 3600, "min": 60, "s": 1}
_STACK_FRAMES_PER_LEVEL = 30


def _get_default_max_memory() -> int:
    """Return three quarters of the machine's or the container's memory, in bytes."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_limit = Path("/sys/fs/cgroup/memory.max")
    if cgroup_limit.exists() and (text := cgroup_limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total * 3 // 4


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The value of each limit. Sizes are in bytes and times in seconds."""

    max_upload: int = 4 * 10**9
    max_unpacked: int = 4 * 10**9
    max_instructions: int = 2_000_000
    max_nesting: int = 200
    max_memory: int = field(default_factory=_get_default_max_memory)
    max_time: int = 3600
    max_kernel_time: int = 60
    max_iterations: int = 10_000
    max_cores: int = 16

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a positive integer, not {value!r}")

    @classmethod
    def from_environment(cls) -> Self:
        """Return the defaults, overridden by the `PASSLENS_MAX_*` variables. Raise InputError for a malformed one."""
        texts = ((limit, os.environ.get(limit.variable, "").strip()) for limit in LIMITS)
        return cls(**{limit.field_name: limit.parse_amount(text) for limit, text in texts if text})


_DEFAULTS = Limits()
_active_limits = ContextVar("limits", default=_DEFAULTS)


def get_limits() -> Limits:
    """Return the limits that are active in the current context."""
    return _active_limits.get()


@contextmanager
def use_limits(limits: Limits) -> Iterator[None]:
    """Activate `limits` in the current context, and raise the recursion limit to what `max_nesting` needs."""
    frame_count = min(1000 + _STACK_FRAMES_PER_LEVEL * limits.max_nesting, 2**31 - 1)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), frame_count))
    token = _active_limits.set(limits)
    try:
        yield
    finally:
        _active_limits.reset(token)


@dataclass(frozen=True)
class Limit:
    """One field of `Limits`, with its units and its error message."""

    field_name: str
    description: str
    """The limit's name in messages, with `{}` for the amount."""
    units: Mapping[str, int] = field(default_factory=dict)

    @property
    def variable(self) -> str:
        return f"PASSLENS_{self.field_name.upper()}"

    @property
    def value(self) -> int:
        value: int = getattr(_active_limits.get(), self.field_name)
        return value

    def parse_amount(self, text: str) -> int:
        """Return the amount that `text`, such as `2GiB` or `90s`, denotes in the base unit."""
        scales = {"": 1} | {unit.lower(): scale for unit, scale in self.units.items()}
        match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([a-z]*)", text.lower())
        if not match or match[2] not in scales or float(match[1]) * scales[match[2]] < 1:
            example = self._format_amount(getattr(_DEFAULTS, self.field_name)).replace(",", "")
            raise InputError(f"{self.variable} must be a positive amount such as '{example}', not '{text}'")
        return round(float(match[1]) * scales[match[2]])

    def _format_amount(self, amount: int) -> str:
        for unit, scale in self.units.items():
            if amount >= scale:
                return f"{amount / scale:.4g} {unit}"
        return f"{amount:,}"

    def format_limit_error(self, subject: str) -> str:
        """Return the message that says that `subject` exceeds this limit."""
        amount = self.description.format(self._format_amount(self.value))
        return f"{subject} is over the limit of {amount}; {self.variable} sets it"

    def check_amount(self, amount: int, subject: str) -> None:
        """Raise InputError, naming `subject`, if `amount` exceeds this limit."""
        if amount > self.value:
            raise InputError(self.format_limit_error(subject))


UPLOAD = Limit("max_upload", "{} for one upload", _BYTE_UNITS)
UNPACKED = Limit("max_unpacked", "{} unpacked", _BYTE_UNITS)
INSTRUCTIONS = Limit("max_instructions", "{} instructions")
NESTING = Limit("max_nesting", "{} levels of nesting")
MEMORY = Limit("max_memory", "{} of memory", _BYTE_UNITS)
TIME = Limit("max_time", "{} of running time", _TIME_UNITS)
KERNEL_TIME = Limit("max_kernel_time", "{} for one kernel", _TIME_UNITS)
ITERATIONS = Limit("max_iterations", "{} iterations")
CORES = Limit("max_cores", "{} cores")
LIMITS = (UPLOAD, UNPACKED, INSTRUCTIONS, NESTING, MEMORY, TIME, KERNEL_TIME, ITERATIONS, CORES)
