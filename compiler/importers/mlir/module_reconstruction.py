"""Reconstructs the whole module after each pass from the dumps in a log.

A nested pipeline runs all its passes on one function before the next, and dumps only that function. Functions are
independent, so these dumps are regrouped into one step for each pass.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from textwrap import dedent
from typing import NamedTuple

from passlens.compiler.asm.mlir.aliases import expand_aliases
from passlens.compiler.trace.snapshot import Text

from .log_splitter import Dump, find_crash_message, find_final_output, find_first_error
from .symbol_scanner import (
    EMPTY_MODULE,
    Symbol,
    find_references,
    get_member_texts,
    iter_symbols,
    locate_symbols,
    replace_symbols,
)

UNLOGGED = "(passes not in the log)"
_NO_INPUT = "the log does not show {} before this pass; add --mlir-print-ir-before-all"
_NO_OUTPUT = "the log ends before it shows this pass's result; add --mlir-print-ir-after-all"

Scope = tuple[Symbol, int]
"""A symbol, and its index among the symbols of the same name."""


@dataclass(frozen=True)
class ModuleState:
    """A module's text, and the symbols in it that have been dumped since."""

    module: Text
    parts: dict[Scope, Text] = field(default_factory=dict)

    def build_text(self) -> str:
        """Return the module's text with `parts` substituted."""
        parts = [(symbol, text()) for (symbol, _), text in self.parts.items()]
        return replace_symbols(self.module(), parts) if parts else self.module()


@dataclass(frozen=True)
class LoggedStep:
    pass_name: str
    state: ModuleState
    dumps: Sequence[Dump]
    """The dumps that contain the pass's result."""
    run: Dump | None = None
    """A dump whose header names the pass, unless the step is the input or a gap."""
    pipeline: str | None = None
    failure: str | None = None
    problem: str | None = None
    is_gap: bool = False
    """Whether it represents unlogged changes between two passes. There usually are none."""


class _PassRun(NamedTuple):
    """One pass on one symbol."""

    header: Dump
    result: Dump | None
    """The dump that contains the result; None if the pass changed nothing or the log omits it."""


def _format_failure(dump: Dump) -> str | None:
    if not dump.has_failed:
        return None
    error = find_first_error(dump.preceding) or find_first_error(dump.following)
    return f"{dump.pass_name} failed" + (f": {error}" if error else ", and the log does not hold its error")


def _find_paired_inputs(dumps: Sequence[Dump]) -> set[Dump]:
    """Return the `Before` dumps that have a corresponding `After` dump."""
    stacks: dict[object, list[Dump]] = defaultdict(list)
    paired = set()
    for dump in dumps:
        stack = stacks[dump.title, dump.anchor, None if dump.is_module else dump.symbol]
        if dump.is_before:
            stack.append(dump)
        elif stack:
            paired.add(stack.pop())
    return paired


def _find_nested_modules(dumps: Sequence[Dump]) -> set[Symbol]:
    """Return the modules that are dumped separately but are nested in another module."""
    modules = {dump.symbol: dump for dump in dumps if dump.is_module and dump.is_complete}
    if len(modules) < 2:
        return set()
    return {p.symbol for symbol, dump in modules.items() for p in iter_symbols(dump.text()) if p.symbol != symbol}


def _iter_pass_groups(queues: dict[Scope, deque[_PassRun]]) -> Iterator[dict[Scope, _PassRun]]:
    """Pop one pass at a time from all `queues` in which it is next."""
    while queues := {scope: queue for scope, queue in queues.items() if queue}:
        title = max(queues.values(), key=len)[0].header.title
        yield {scope: queue.popleft() for scope, queue in queues.items() if queue[0].header.title == title}


def _extract_parts(module: Dump, earlier: dict[Scope, Text]) -> dict[Scope, Text]:
    """Return the texts of the symbols in `earlier` as they are in `module`, a later dump."""

    @cache
    def extract_texts() -> dict[Scope, str]:
        module_text = expand_aliases(module.text(), with_locations=True)
        spans = locate_symbols(module_text, [(symbol, get_text()) for (symbol, _), get_text in earlier.items()])
        return {scope: dedent(module_text[span.start : span.end]) + "\n" for scope, span in zip(earlier, spans) if span}

    def get_text(scope: Scope) -> str:
        return extract_texts().get(scope) or earlier[scope]()

    return {scope: partial(get_text, scope) for scope in earlier}


class _StepBuilder:
    def __init__(self, dumps: list[Dump]) -> None:
        self._last, self._output = dumps[-1], find_final_output(dumps[-1])
        self._dumps = [*dumps, self._output] if self._output else dumps
        self._paired_inputs = _find_paired_inputs(dumps)
        self._nested_modules = _find_nested_modules(dumps)
        before_dumps = [dump for dump in dumps[:-1] if dump.is_before]
        has_after_dumps = any(not dump.is_before and not dump.has_failed for dump in dumps)
        self._skips_unchanged = has_after_dumps and not self._paired_inputs.issuperset(before_dumps)
        self._steps: list[LoggedStep] = []
        self._state: ModuleState | None = None
        self._pending: Dump | None = None
        """The module-level pass whose result the next dumps contain."""
        self._enclosing_passes: list[Dump] = []
        """The passes, such as the inliner, that are currently running nested pipelines."""
        self._symbols_from_later_dump: list[str] = []

    def build_steps(self) -> list[LoggedStep]:
        groups = [(key, list(group)) for key, group in itertools.groupby(self._dumps, self._is_module_dump)]
        for (is_whole, dumps), (_, later) in zip(groups, [*groups[1:], (True, [])]):
            if is_whole:
                for dump in dumps:
                    self._process_module_dump(dump)
            else:
                self._process_symbol_dumps(dumps, next((dump for dump in later if dump.is_complete), None))
        self._finish_steps()
        return self._steps

    def _is_module_dump(self, dump: Dump) -> bool:
        if not dump.is_module:
            return not dump.symbol.name and not dump.symbol.operation.endswith(".initializer")
        return dump.anchor is not None or dump.symbol not in self._nested_modules

    def _add_step(self, run: Dump, state: ModuleState, dumps: Sequence[Dump], problem: str | None = None) -> None:
        if not self._steps:
            problem = _NO_INPUT.format("the module")
        failure = next(filter(None, map(_format_failure, dumps)), None)
        scope = run.anchor or run.symbol
        nested = (
            [] if self._is_module_dump(run) and scope.operation in (run.symbol.operation, "builtin.module") else [scope]
        )
        pipelines = [dump.pass_name for dump in self._enclosing_passes]
        pipelines += [f"{operation} @{name}" if run.anchor else operation for operation, name in nested]
        self._steps.append(LoggedStep(run.pass_name, state, dumps, run, "/".join(pipelines) or None, failure, problem))
        self._state = state

    def _record_pass_input(self, state: ModuleState, dumps: Sequence[Dump]) -> None:
        """Record `state`, a pass's input, as the pending pass's result, the trace's input, or a gap."""
        pending, self._pending = self._pending, None
        if pending:
            self._add_step(pending, state, dumps)
        elif not self._steps:
            self._steps.append(LoggedStep("input", state, dumps))
        else:
            name = self._enclosing_passes[-1].pass_name if self._enclosing_passes else UNLOGGED
            self._steps.append(LoggedStep(name, state, dumps, is_gap=True))
        self._state = state

    def _flush_pending(self, problem: str | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending and self._state:
            self._add_step(pending, self._state, (), problem)

    def _process_module_dump(self, dump: Dump) -> None:
        missing_symbols, self._symbols_from_later_dump = self._symbols_from_later_dump, []
        if dump.is_before:
            self._record_pass_input(ModuleState(dump.text), [dump])
            if dump in self._paired_inputs:
                self._enclosing_passes.append(dump)
            elif dump is not self._output:
                self._pending = dump
            return
        self._flush_pending()
        if self._enclosing_passes and self._enclosing_passes[-1].title == dump.title:
            self._enclosing_passes.pop()
        self._add_step(
            dump,
            ModuleState(dump.text),
            [dump],
            _NO_INPUT.format(f"@{missing_symbols[0]}") if missing_symbols else None,
        )

    def _process_symbol_dumps(self, dumps: list[Dump], after: Dump | None) -> None:
        """Add steps for consecutive `dumps` of single symbols. `after` is the next module dump."""
        by_scope = self._group_by_scope(dumps)
        first_dumps = {
            scope: symbol_dumps[0]
            for scope, symbol_dumps in by_scope.items()
            if symbol_dumps[0].is_before or self._state is None
        }
        state = self._get_enclosing_state(dumps, after)
        state = replace(state, parts=state.parts | {s: d.text for s, d in first_dumps.items() if d.is_complete})
        if before_dumps := dict.fromkeys(dump for dump in first_dumps.values() if dump.is_before):
            self._record_pass_input(state, list(before_dumps))
        else:
            self._flush_pending()
        result_dump = after if after and after.is_before else None
        for runs in _iter_pass_groups(
            {scope: deque(self._iter_pass_runs(symbol_dumps, result_dump)) for scope, symbol_dumps in by_scope.items()}
        ):
            starts = {
                s: run.header for s, run in runs.items() if run.header.is_before and run.header not in before_dumps
            }
            if starts and any(run.result and not run.result.is_before for run in runs.values()):
                state = replace(state, parts=state.parts | {s: d.text for s, d in starts.items() if d.is_complete})
                self._record_pass_input(state, list(starts.values()))
            parts = {scope: run.result.text for scope, run in runs.items() if run.result and run.result.is_complete}
            if after:
                parts |= _extract_parts(after, {s: run.header.text for s, run in runs.items() if run.result is after})
            state = replace(state, parts=state.parts | parts)
            lacks_result = not self._skips_unchanged and any(run.result is None for run in runs.values())
            results = list(dict.fromkeys(run.result for run in runs.values() if run.result))
            self._add_step(next(iter(runs.values())).header, state, results, _NO_OUTPUT if lacks_result else None)

    def _group_by_scope(self, dumps: list[Dump]) -> dict[Scope, list[Dump]]:
        """Group `dumps` by scope. Symbols of one name run the same passes in sequence, so they divide evenly."""
        by_symbol = defaultdict(list)
        for dump in dumps:
            by_symbol[dump.symbol].append(dump)
        counts = Counter(span.symbol for span in iter_symbols(self._state.build_text())) if self._state else Counter()
        scopes: dict[Scope, list[Dump]] = {}
        for symbol, symbol_dumps in by_symbol.items():
            count = counts[symbol] if counts[symbol] and len(symbol_dumps) % counts[symbol] == 0 else 1
            group_size = len(symbol_dumps) // count
            scopes |= {
                (symbol, index): symbol_dumps[index * group_size : (index + 1) * group_size] for index in range(count)
            }
        return scopes

    def _iter_pass_runs(self, dumps: list[Dump], module: Dump | None) -> Iterator[_PassRun]:
        """Yield one symbol's pass runs. Without an `After` dump, a pass's result is the next pass's input."""
        for before, dump, following in zip([None, *dumps], dumps, [*dumps[1:], module]):
            if not dump.is_before:
                is_paired = before and before.is_before and before.title == dump.title
                yield _PassRun(before if before and is_paired else dump, dump)
            elif not following or following.is_before:
                yield _PassRun(dump, following)
            elif following.title != dump.title:
                yield _PassRun(dump, None)

    def _get_enclosing_state(self, dumps: list[Dump], after: Dump | None) -> ModuleState:
        """Return the module that encloses `dumps`. Nested passes do not modify it, so `after` can supply it."""
        if self._state and not self._pending and not self._enclosing_passes:
            return self._state
        if after and after.is_before and not self._enclosing_passes:
            return ModuleState(after.text)
        state = self._state or ModuleState(lambda: EMPTY_MODULE)
        if after is None:
            return state
        later = get_member_texts(expand_aliases(after.text(), with_locations=True))
        known = {dump.symbol.name for dump in dumps} | get_member_texts(state.build_text()).keys()
        required_names = set().union(*(find_references(dump.text()) for dump in dumps))
        if self._state is None:
            required_names |= {name for name, text in later.items() if text.startswith("func.func @")}
        parts = dict(state.parts)
        while missing := sorted(required_names & later.keys() - known):
            for name in missing:
                text = later[name]
                parts[next(iter_symbols(text)).symbol, 0] = text.__str__
                self._symbols_from_later_dump += [name] * (self._state is None and text.count("\n") > 1)
                required_names |= find_references(text)
            known.update(missing)
        return replace(state, parts=parts)

    def _finish_steps(self) -> None:
        if self._enclosing_passes:
            self._pending = self._pending or self._enclosing_passes.pop()
        self._flush_pending(None if self._skips_unchanged else _NO_OUTPUT)
        last, rest = self._last, self._last.following
        crash, error = find_crash_message(rest), find_first_error(rest) if last.is_before else None
        if (crash or error) and not any(step.failure for step in self._steps):
            name = last.pass_name if last.is_before else f"the pass after {last.pass_name}"
            failure = f"{name} crashed: {crash}" if crash else f"{name} failed: {error}"
            step_indices = [i for i, step in enumerate(self._steps) if step.run and step.pass_name == name]
            if step_indices:
                self._steps[step_indices[-1]] = replace(self._steps[step_indices[-1]], failure=failure, problem=None)
            else:
                self._steps.append(LoggedStep(UNLOGGED, self._steps[-1].state, (), failure=failure))


def reconstruct_steps(dumps: list[Dump]) -> list[LoggedStep]:
    """Return the steps of one compilation's `dumps`."""
    return _StepBuilder(dumps).build_steps()
