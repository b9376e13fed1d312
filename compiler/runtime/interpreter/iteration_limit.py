"""Limits the iterations of open-ended loops, long before the evaluator's own budget would."""

import logging
import math
import time
from collections.abc import Container

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ops.eval_context import EvalContext
from passlens.compiler.ops.op_queries import is_open_ended_loop

from .evaluator import Listener

PROGRESS_LOGGER = logging.getLogger("passlens.progress")
PROGRESS_SECONDS = 2.0
_GROWTH = 20
_SPARE = 1000
_RETRY_ITERATIONS = 100


class LoopBudget(Listener):
    """Counts iterations for each outermost instruction, nested loops included, and logs the progress of slow ones."""

    def __init__(self, max_iterations: float = math.inf, max_total: float = math.inf) -> None:
        """`max_iterations` applies to one instruction, and `max_total` to all together."""
        self.longest = 0
        """The most iterations that one instruction has needed to end."""
        self.known: Container[str] = ()
        """The loops that are limited to a multiple of `longest`. A new loop may replace a whole-array operation."""
        self.exhaustion: str | None = None
        """Which loop first exceeded the budget, as a clause."""
        self._max_iterations, self._remaining = max_iterations, max_total
        self._count, self._next_progress_time = 0, 0.0

    def enter_iteration(self, ctx: EvalContext) -> None:
        if not is_open_ended_loop(ctx.op):
            return
        name, now = ctx.op.name, time.monotonic()
        if not self._count or now >= self._next_progress_time:
            if self._count:
                PROGRESS_LOGGER.info("Evaluating %s: iteration %s", name, f"{self._count:,}")
            self._next_progress_time = now + PROGRESS_SECONDS
        self._count, self._remaining = self._count + 1, self._remaining - 1
        if self._count > self._max_iterations or self._remaining < 0:
            self._stop_loop(name)
        if self._count > _GROWTH * self.longest + _SPARE and name in self.known:
            count, self._count = self._count - 1, 0
            raise ProgramFault(
                f"{name} no longer ends: it was stopped after {count:,} iterations, and no loop had "
                f"taken over {self.longest:,}"
            )

    def _stop_loop(self, name: str) -> None:
        """Abort loop `name`. Later snapshots have the same loop, so their budget is lowered too."""
        self.exhaustion = self.exhaustion or (
            f"{name} was stopped after {self._count - 1:,} iterations, so the outputs that depend on it were left out "
            "(PASSLENS_MAX_ITERATIONS sets the budget)"
        )
        self._count, self._max_iterations = 0, min(self._max_iterations, 2 * self.longest + _RETRY_ITERATIONS)
        raise CannotExecute(self.exhaustion)

    def end_instruction(self) -> None:
        """Called after each instruction."""
        if self._count:
            self.longest, self._count = max(self.longest, self._count), 0
