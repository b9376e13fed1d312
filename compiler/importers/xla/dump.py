"""One module of an XLA dump, as a source of snapshots."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from passlens.compiler.asm.hlo.module_parser import HloParser
from passlens.compiler.checker.hazards.hazard import is_scheduled
from passlens.compiler.errors import InputError
from passlens.compiler.importers.archives import read_content, read_text
from passlens.compiler.importers.observed_outputs import to_global_signature
from passlens.compiler.ir import Module
from passlens.compiler.ir.lineage import Decline, Lineage
from passlens.compiler.limits import INSTRUCTIONS, NESTING
from passlens.compiler.runtime.inputs.npz import HostArray
from passlens.compiler.trace.snapshot import Snapshot, Source, Text

from .captured_arrays import read_captured_execution
from .file_names import (
    LAST_STAGE,
    METADATA,
    DumpedModule,
    DumpFile,
    get_pass_names,
    infer_nesting,
    parse_execution_number,
)
from .invariants import PipelineStages

_BINARY_SUFFIXES = (".pb", ".o", ".cubin", ".so", ".bin", ".gz", ".npz")
_PASS_FILTER = re.compile(r'^xla_dump_hlo_(?:pass|pipeline)_re: "(?!\.\*")', re.MULTILINE)
_DECLINED = re.compile(r'producer_ineligible \{\s*producer_name: "(.*)"\s*reason: "(.*)"')
_FUSION_PASS = "priority-fusion"
_MAX_EXECUTION_SPAN = 1 << 22
"""Execution numbers that differ by more than this come from different processes."""
SEVERAL_PASSES = "the passes up to "


def _select_latest_compilation(files: list[DumpFile], paths: Mapping[str, Path]) -> list[DumpFile] | None:
    """Return the `files` of the latest compilation, or None if ambiguous. XLA never deletes stale files."""
    counts = Counter(file.number for file in files if file.number is not None)
    repeated = [number for number, count in counts.items() if count > 1]
    if not repeated:
        return files
    start = paths[files[0].path].stat().st_mtime
    latest = [file for file in files if paths[file.path].stat().st_mtime >= start]
    numbers = [file.number for file in latest if file.number is not None]
    return latest if numbers == list(range(len(numbers))) and max(repeated) < len(numbers) else None


class XlaDump:
    def __init__(self, dumped: DumpedModule, paths: Mapping[str, Path]) -> None:
        latest = _select_latest_compilation(dumped.snapshots, paths)
        self._dumped, self._paths = dumped._replace(snapshots=latest or dumped.snapshots[:1]), paths
        self._is_mixed = latest is None
        self._parser = HloParser()
        self._latest: tuple[str, Module] | None = None

    def _get_text_loader(self, name: str) -> Text:
        return partial(read_text, self._paths[name], name.rpartition("/")[2])

    def _read_attachment(self, name: str) -> str:
        try:
            return self._get_text_loader(self._dumped.others[name])()
        except (KeyError, InputError):
            return ""

    def _parse_file(self, file: DumpFile) -> Module:
        text = self._get_text_loader(file.path)()
        if self._latest is None or text != self._latest[0]:
            # A file truncated between two computations would parse, with the last one as its entry.
            if "\nENTRY " not in text:
                raise InputError(f"{file.base_name} ends before its ENTRY computation")
            INSTRUCTIONS.check_amount(text.count("\n  "), file.base_name)
            try:
                self._latest = text, self._parser.parse_module(text, file.base_name)
            except RecursionError:
                raise InputError(NESTING.format_limit_error(file.base_name)) from None
        return self._latest[1]

    def parse_first_module(self) -> Module:
        """Return the first snapshot that parses, with its caller's signature."""
        errors = []
        for file in self._dumped.snapshots:
            try:
                return to_global_signature(self._parse_file(file))
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _parse_final_module(self) -> Module | None:
        file = self._dumped.snapshots[-1]
        with suppress(InputError, RecursionError):
            if file.after == LAST_STAGE:
                return self._parser.parse_module(self._get_text_loader(file.path)(), file.base_name)
        return None

    def _get_pipelines_and_times(self) -> list[tuple[str | None, float | None]]:
        files = self._dumped.snapshots
        inferred = [(pipeline, None) for pipeline in infer_nesting(files)]
        if not (metadata := self._read_attachment(METADATA)):
            return list(inferred)
        from .pass_metadata import read_pass_runs

        runs = read_pass_runs(metadata)
        timings: list[tuple[str | None, float | None]] = []
        for file in reversed(files):
            # A pass such as copy-insertion dumps its phases, which have no records, before its own file.
            outer = timings[-1][0] if timings and file.number is not None and file.before is None else None
            guess = f"{outer}/{file.pipeline}" if outer and not outer.endswith(f"/{file.pipeline}") else outer
            timings.append(runs.get(file.base_name) or (guess or inferred[-1 - len(timings)][0], None))
        return timings[::-1]

    def _estimate_times(self) -> dict[str, float]:
        """Return, by path, the time between each pass's file and the one before, or nothing if the times were lost."""
        numbered = [file.path for file in self._dumped.snapshots if file.number is not None]
        times = [self._paths[path].stat().st_mtime for path in numbered]
        # Copying a dump reorders its times, and most archives round them to seconds.
        if times != sorted(times) or all(time.is_integer() for time in times):
            return {}
        return {path: end - start for path, (start, end) in zip(numbered[1:], pairwise(times))}

    def _iter_single_pass_flags(self) -> Iterator[bool]:
        """Yield whether each file covers one pass. After skipped or missing files, it covers several."""
        is_selective = _PASS_FILTER.search(self._read_attachment("debug_options")) is not None
        yield True
        for last, file in pairwise(self._dumped.snapshots):
            if file.number is None:
                yield last.number is not None and not is_selective
            else:
                is_next = file.number == (0 if last.number is None else last.number + 1)
                yield is_next and not (is_selective and last.before != file.after)

    def _parse_fusion_declines(self) -> list[Decline]:
        """Return XLA's last reason for not fusing each producer into its consumers."""
        reasons = dict(_DECLINED.findall(self._read_attachment("priority_fusion_dump.txt")))
        return [Decline(_FUSION_PASS, producer, reason) for producer, reason in reasons.items()]

    def iter_snapshots(self) -> Iterator[Snapshot]:
        """Yield a snapshot for each file, and a final unchecked one if the dump is incomplete."""
        files = self._dumped.snapshots
        fusion_file = next((file for file in reversed(files) if file.after == _FUSION_PASS), None)
        problem = None
        timings = self._get_pipelines_and_times()
        estimates = self._estimate_times() if all(seconds is None for _, seconds in timings) else {}
        names = get_pass_names(files, [pipeline for pipeline, _ in timings])
        stages = PipelineStages(files)
        for index, (file, name, is_single_pass, (pipeline, seconds)) in enumerate(
            zip(files, names, self._iter_single_pass_flags(), timings)
        ):
            if problem or not is_single_pass:
                name = f"{SEVERAL_PASSES}{name}"
            module = problem = None
            try:
                module = self._parse_file(file)
            except InputError as error:
                position = f"{file.base_name}:{error.position.line}:{error.position.column}: " if error.position else ""
                problem = f"its file is truncated or cannot be parsed ({position}{error.message})"
            lineage, text = (
                Lineage(declines=self._parse_fusion_declines() if file is fusion_file else []),
                self._get_text_loader(file.path),
            )
            invariants = stages.get_invariants(index, module is not None and is_scheduled(module))
            yield Snapshot(
                name,
                module,
                seconds,
                pipeline,
                lineage,
                problem=problem,
                file=file.base_name,
                text=text,
                invariants=invariants,
                estimated_seconds=estimates.get(file.path),
            )
        if problem := self._describe_missing_passes():
            yield Snapshot("the other passes", None, problem=problem)

    def _describe_missing_passes(self) -> str | None:
        """Return why the files do not cover the compilation to its end, or None if they do."""
        if self._is_mixed:
            return "the directory holds the files of several runs mixed together; empty it and dump again"
        if (last := self._dumped.snapshots[-1]).after != LAST_STAGE:
            return (
                f"the dump ends at {last.base_name} and has no {LAST_STAGE} file; "
                "the compiler crashed or was stopped, or files are missing"
            )
        return None

    def _load_execution(self) -> tuple[Sequence[HostArray] | None, Sequence[HostArray] | None, int | None]:
        """Return the earliest readable inputs, outputs and execution index. Several processes give no outputs."""
        other_files = {name: self._paths[path] for name, path in self._dumped.others.items()}
        if captured := read_captured_execution(other_files, self.parse_first_module):
            return captured
        numbered = ((parse_execution_number(name), path) for name, path in self._dumped.others.items())
        executions = sorted((number, path) for number, path in numbered if number is not None)
        for _, name in executions:
            from .hlo_snapshot import read_execution

            try:
                content = read_content(self._paths[name], name)
                inputs, outputs = read_execution(content, self.parse_first_module().entries[0], name)
            except InputError:
                continue
            return inputs, outputs if executions[-1][0] - executions[0][0] < _MAX_EXECUTION_SPAN else None, None
        return None, None, None

    def create_source(self) -> Source:
        """Return the source of this module's snapshots, arrays and attachments."""
        dumped = self._dumped
        attachments = {
            name: self._get_text_loader(path)
            for name, path in dumped.others.items()
            if not name.endswith(_BINARY_SUFFIXES)
        }
        inputs, observed, execution = self._load_execution()
        return Source(
            dumped.name,
            len(dumped.snapshots) + bool(self._describe_missing_passes()),
            self.iter_snapshots,
            inputs,
            observed,
            dumped.target,
            attachments,
            self._parse_final_module,
            execution,
        )
