"""An MLIR log, or a `--mlir-print-ir-tree-dir` directory, as a source of snapshots."""

import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import PurePosixPath

from passlens.compiler.asm.mlir.module_parser import parse_logged_module
from passlens.compiler.asm.mlir.op_parser import VARIANT
from passlens.compiler.errors import InputError
from passlens.compiler.ir import Module, Region
from passlens.compiler.ops import DEFINITIONS
from passlens.compiler.trace.snapshot import Snapshot, Source, Text

from .log_splitter import HEADER, Dump, split_compilations, split_log
from .module_reconstruction import LoggedStep, reconstruct_steps
from .symbol_scanner import get_member_texts
from .timing_report import parse_pass_times

_NO_ENTRY = re.compile(r'\A(?!\S*func\b)|\A\S+ private |sym_visibility = "private"')
_TREE_FILE = re.compile(r"((?:\d{1,9}_)+)[^/]*\.mlir")


def is_log(text: str) -> bool:
    """Return whether `text` contains an `IR Dump` header."""
    return HEADER.search(text) is not None


def is_tree_file(path: str) -> bool:
    """Return whether `path` has the form of a file name that `--mlir-print-ir-tree-dir` writes."""
    return _TREE_FILE.fullmatch(PurePosixPath(path).name) is not None


def parse_log(text: str, file: str) -> list[Source]:
    """Return one source for each compilation in the log `text`. Errors refer to it as `file`."""
    return _create_sources(split_log(lambda: text, file), file)


def parse_log_tree(files: Mapping[str, Text], name: str) -> list[Source]:
    """Return one source for each compilation in `files`, the tree files by `/`-separated path."""

    def parse_counters(path: str) -> tuple[list[int], str]:
        """Return the sort key of `path`: the pass counts of the enclosing operations and its own."""
        match = _TREE_FILE.fullmatch(PurePosixPath(path).name)
        return [int(number) for number in match[1].split("_")[:-1]] if match else [], path

    trees: dict[PurePosixPath, list[Dump]] = {}
    for numbers, path in sorted(map(parse_counters, files)):
        if numbers:
            root = PurePosixPath(*PurePosixPath(path).parts[: -len(numbers)])
            trees.setdefault(root, []).extend(split_log(files[path], path))
    return [source for dumps in trees.values() if dumps for source in _create_sources(dumps, name)] or _create_sources(
        [], name
    )


def _create_sources(dumps: list[Dump], file: str) -> list[Source]:
    if not dumps:
        raise InputError(f"{file} holds no IR dump; run the compiler with --mlir-print-ir-after-all")
    return [_create_source(compilation, file) for compilation in split_compilations(dumps)]


def _create_source(dumps: list[Dump], file: str) -> Source:
    steps = reconstruct_steps(dumps)
    diagnostics = "\n".join(filter(None, map(str.strip, (dumps[0].preceding, *(dump.following for dump in dumps)))))
    return Source(
        _get_module_name(dumps, steps[0]) or PurePosixPath(file).stem,
        sum(not step.is_gap for step in steps),
        lambda: _iter_snapshots(steps, parse_pass_times(steps, diagnostics)),
        attachments={"diagnostics.txt": lambda: diagnostics + "\n"} if diagnostics else {},
    )


def _get_module_name(dumps: list[Dump], first: LoggedStep) -> str:
    """Return the module's name, or else that of its entry function."""
    if name := next((dump.symbol.name for dump in dumps if dump.is_module), ""):
        return name
    public = [name for name, text in get_member_texts(first.state.build_text()).items() if not _NO_ENTRY.search(text)]
    return "main" if "main" in public else next(iter(public), "")


def _compute_content_key(module: Module) -> Hashable:
    """Return a key that is equal for modules that differ only in value names, locations and aliases."""
    functions = {
        (f.name, f.visibility, f.extra, f.result_extra, f.body.result_types, f.body.digest)
        for f in module.functions.values()
    }
    return module.name, module.extra, frozenset(functions), Region((), module.declarations, (), ()).digest


def _format_parse_error(step: LoggedStep, error: InputError) -> str:
    """Describe `error` by its line in the log, since the parsed text may combine several dumps."""
    if step.state.parts and error.message.startswith(("there is no function", "there is no global")):
        return f"{error.message} in the log; add --mlir-print-ir-module-scope --mlir-disable-threading"
    error_line = error.position.text.strip() if error.position else None
    for dump in step.dumps:
        lines = [line.strip() for line in dump.text().splitlines()]
        if error_line in lines:
            return f"its IR cannot be read at {dump.file}:{dump.line + lines.index(error_line)}: {error.message}"
    return f"its IR cannot be read: {error.message}"


def _iter_snapshots(steps: list[LoggedStep], times: list[float | None]) -> Iterator[Snapshot]:
    latest: Module | None = None
    latest_text, latest_content = "", None
    for step, seconds in zip(steps, times):
        module, problem, text = latest, step.problem, step.state.build_text()
        get_text = step.state.build_text
        if truncated := next((dump for dump in step.dumps if not dump.is_complete), None):
            module, problem, get_text = (
                None,
                f"its IR, from {truncated.file}:{truncated.line} on, is truncated",
                truncated.text,
            )
        elif text != latest_text:
            try:
                module, parse_error = parse_logged_module(text, "")
            except InputError as error:
                module, problem = None, _format_parse_error(step, error)
            else:
                if parse_error and all(op.kind in DEFINITIONS or op.kind.endswith(VARIANT) for op in module.iter_ops()):
                    problem = _format_parse_error(step, parse_error)
                content = _compute_content_key(module)
                module = latest if content == latest_content else module
                latest_text, latest_content = text, content
        if step.is_gap and (module is latest or module is None):
            continue
        latest = module or latest
        file = PurePosixPath(step.dumps[0].file).name if step.dumps else None
        yield Snapshot(
            step.pass_name,
            module,
            seconds,
            step.pipeline,
            failure=step.failure,
            problem=problem,
            file=file,
            text=get_text,
        )
