"""Simulated replicas and partitions. Each is a thread, but only one runs at a time, so results are deterministic."""

import contextvars
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from passlens.compiler.errors import CannotExecute, ProgramFault
from passlens.compiler.ir import Module, Region
from passlens.compiler.ops.eval_context import EvalContext, Value

MAX_PROCESSES = 256
_COUNTS = {"replicas": ("replica_count", "mhlo.num_replicas"), "partitions": ("num_partitions", "mhlo.num_partitions")}
COUNT_KEYS = frozenset(key for keys in _COUNTS.values() for key in keys)
PARTITIONED_KEY = "passlens_partitioned"


class ProcessGrid:
    """A grid of processes, numbered `replica * partitions + partition`."""

    def __init__(self, replicas: int, partitions: int, infeed: Sequence[Value] = ()) -> None:
        require_process_count(replicas * partitions)
        self.replicas, self.partitions = replicas, partitions
        self.infeed = deque(infeed)
        self.channels: defaultdict[Hashable, deque[Value]] = defaultdict(deque)
        self._condition = threading.Condition()
        self._running_count = replicas * partitions
        self._waiting: dict[int, Callable[[], Any]] = {}
        self._rendezvous: dict[Hashable, dict[int, Value]] = {}
        self._arrival_counts: Counter[Hashable] = Counter()
        self._failure: BaseException | None = None

    def run(self, ctx: EvalContext, bodies: Sequence[Region], arguments: Sequence[Sequence[Value]]) -> list[Value]:
        """Run `bodies[i]` on `arguments[i]` in process i, and return the results in process order."""
        results: list[Value] = [None] * len(bodies)

        def run_process(index: int) -> None:
            with self._condition:
                try:
                    evaluator = ctx.evaluator.fork_process(Process(self, index))
                    results[index] = evaluator.run_region(bodies[index], arguments[index], ctx)
                except BaseException as error:
                    self._failure = self._failure or error
                self._running_count -= 1
                self._condition.notify_all()

        # The copied context carries NumPy's floating-point error state.
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(run_process, index), daemon=True)
            for index in range(len(bodies))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        return results

    def wait_until(self, index: int, is_ready: Callable[[], Any], name: str) -> None:
        """Block process `index` until `is_ready()`; on deadlock, raise ProgramFault for instruction `name`."""
        with self._condition:
            self._waiting[index] = is_ready
            self._condition.notify_all()
            while not is_ready():
                if len(self._waiting) == self._running_count and not any(ready() for ready in self._waiting.values()):
                    raise ProgramFault(f"{name} deadlocks: no other process reaches the matching operation")
                if self._failure:
                    raise self._failure
                self._condition.wait()
            del self._waiting[index]

    def exchange_values(self, index: int, group: Sequence[int], ctx: EvalContext, value: Value) -> list[Value]:
        """Contribute `value` as process `index`, and return the values of all processes in `group`, in order."""
        collective = tuple(group), ctx.op.kind, ctx.op.type, ctx.attrs["channel"]
        self._arrival_counts[collective, index] += 1
        key = collective, self._arrival_counts[collective, index]
        arrivals = self._rendezvous.setdefault(key, {})
        arrivals[index] = value
        if len(arrivals) == len(group):
            del self._rendezvous[key]
        self.wait_until(index, lambda: len(arrivals) == len(group), ctx.op.name)
        return [arrivals[member] for member in group]


class Process(NamedTuple):
    grid: ProcessGrid
    number: int

    @property
    def replica(self) -> int:
        return self.number // self.grid.partitions

    @property
    def partition(self) -> int:
        return self.number % self.grid.partitions


def require_process_count(count: int) -> None:
    """Raise CannotExecute unless `count` is from 1 to MAX_PROCESSES."""
    if not 0 < count <= MAX_PROCESSES:
        raise CannotExecute(f"Passlens simulates 1 to {MAX_PROCESSES} processes, not {count:,}")


def get_declared_grid(module: Module) -> tuple[int, int]:
    """Return the replica and partition counts in the header of `module`; each defaults to 1."""
    return _parse_grid(module.extra)


@lru_cache(maxsize=16)
def _parse_grid(attributes: Iterable[tuple[str, str]]) -> tuple[int, int]:
    header = dict(attributes)
    texts = (header.get(hlo) or header.get(mlir, "") for hlo, mlir in _COUNTS.values())
    replicas, partitions = (int(match[0]) if (match := re.match(r"\d{1,9}", text)) else 1 for text in texts)
    return replicas, partitions


def count_devices(module: Module) -> int:
    """Return the number of devices that the header of `module` declares."""
    replicas, partitions = get_declared_grid(module)
    return replicas * partitions


def is_partitioned(module: Module) -> bool:
    """Return whether `module` was legalized from one that each device runs on local arrays."""
    return any(key == PARTITIONED_KEY for key, _ in module.extra)


def mark_partitioned(module: Module) -> Module:
    """Return a copy of `module` for which `is_partitioned` holds."""
    return replace(module, extra=(*module.extra, (PARTITIONED_KEY, "true")))


def get_current_process(ctx: EvalContext) -> Process:
    """Return the process that evaluates `ctx`. Outside a grid, the module must declare only one process."""
    process: Process | None = ctx.evaluator.process
    if process is None and (grid := get_declared_grid(ctx.evaluator.module)) != (1, 1):
        raise CannotExecute(f"{ctx.op.name} needs all {grid[0] * grid[1]} of the module's processes")
    return process or Process(ProcessGrid(1, 1), 0)
