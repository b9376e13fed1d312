"""Parses the file names of an XLA dump into modules, step order, passes and pipelines."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

PIPELINE_START = "pipeline-start"
LAST_STAGE = "after_optimizations"
METADATA = "metadata.textproto"
# Between the module's number and the rest is its name, which may hold dots; XLA leaves out one that is too long.
_MODULE = r"(?P<directory>.*/)?(?:(?P<time>\d+)\.)?(?P<module>module_\d+)"
_SNAPSHOT = re.compile(
    rf"{_MODULE}(?:\.(?P<name>[^/]+))?\."
    r"(?:(?P<number>\d{4,9})\.(?P<pipeline>[^/]+?)\.after_(?P<after>[^/]+?)(?:\.before_(?P<before>[^/]+))?"
    r"|(?P<stage>before_optimizations|after_spmd_partitioner|before_config_assignment)"
    r"|[^./]*after_optimizations)\.txt"
)
_ANY_FILE = re.compile(rf"{_MODULE}\.(?P<rest>.+)")
_EXECUTION = re.compile(r"(?:^|\.)snapshot\.(-?\d{1,20})\.pb$")
_CAPTURED_ARRAYS = re.compile(r"(?:^|\.)execution_(\d{1,20})\.(inputs|outputs)\.npz$")
_TRITON_LOG = re.compile(r".*\.(?:triton-to-llvm\.txt|triton-passes\.log)")
"""`NAME.FUSION` precedes this suffix, without the number of the module NAME."""
_GPU = re.compile(r"\.sm_(\d+)\.(\d)[a-z]?_gpu_after_optimizations")
_ROCM = re.compile(r"\.gfx[^./]*_gpu_after_optimizations")
_PASS_BY_NESTED_PIPELINE = {"spmd-cleanup": "spmd-partitioning"}
"""The pipelines that a pass runs on its own result. A dump that ends in one has no file that names the pass."""
_TARGET_WITHOUT_TF32 = 70
_STAGES = ("before_optimizations", "after_spmd_partitioner", "before_config_assignment")


class DumpFile(NamedTuple):
    """A snapshot's file. Those without a number are written at fixed stages of a compilation."""

    path: str
    after: str
    number: int | None = None
    pipeline: str | None = None
    before: str | None = None

    @property
    def base_name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def order(self) -> tuple[int, int]:
        if self.number is not None:
            return 1, self.number
        return (2 * _STAGES.index(self.after) if self.after in _STAGES else 2 * len(_STAGES)), 0


class DumpedModule(NamedTuple):
    name: str
    snapshots: list[DumpFile]
    others: dict[str, str]
    """The paths of the module's other files, by the part of the file name after the module name."""

    @property
    def target(self) -> int | None:
        if _ROCM.search(self.snapshots[-1].path):
            return _TARGET_WITHOUT_TF32
        match = _GPU.search(self.snapshots[-1].path)
        return int(match[1] + match[2]) if match else None


def is_dump_file(path: str) -> bool:
    """Return whether `path` has the form of a file name in an XLA dump."""
    return _ANY_FILE.fullmatch(path) is not None


def parse_execution_number(path: str) -> int | None:
    """Return the execution number of the `HloSnapshot` file `path`, or None. Numbering starts anywhere."""
    match = _EXECUTION.search(path)
    return int(match[1]) if match else None


def parse_execution_file_name(path: str) -> tuple[int, str] | None:
    """Return the execution index and the role, `inputs` or `outputs`, of a file that `passlens record` saved."""
    match = _CAPTURED_ARRAYS.search(path)
    return (int(match[1]), match[2]) if match else None


def get_module_prefix(path: str) -> str | None:
    """Return the prefix of `path` that all files of its module share, or None if it is not a dump file."""
    match = _ANY_FILE.fullmatch(path)
    return f"{match['directory'] or ''}{match['module']}" if match else None


def group_by_module(paths: Iterable[str]) -> list[DumpedModule]:
    """Group `paths` by module number, timestamp and name, since processes reuse module numbers."""
    snapshots: dict[str, dict[tuple[str, str], list[DumpFile]]] = defaultdict(lambda: defaultdict(list))
    others: dict[str | None, list[re.Match[str]]] = defaultdict(list)
    triton_logs = []
    for path in paths:
        # Otherwise the name group would match the part of `sm_9.0a` before the dot.
        if match := _SNAPSHOT.fullmatch(_GPU.sub(r".sm_\1\2_gpu_after_optimizations", path)):
            number = int(match["number"]) if match["number"] else None
            after = match["after"] or match["stage"] or LAST_STAGE
            file = DumpFile(path, after, number, match["pipeline"], match["before"])
            snapshots[get_module_prefix(path) or ""][match["time"] or "", match["name"] or ""].append(file)
        elif match := _ANY_FILE.fullmatch(path):
            others[get_module_prefix(path)].append(match)
        elif _TRITON_LOG.fullmatch(path):
            triton_logs.append(path)
    modules = []
    for module, groups in snapshots.items():
        named = [key for key in groups if key[1] or [time for time, _ in groups].count(key[0]) == 1]
        for time, name in named:
            # A file without a timestamp is ignored if it could belong to two modules.
            other_modules = [other for other in named if other != (time, name)]
            other_files = {
                re.sub(rf"^{re.escape(name)}[./]+", "", match["rest"]): match[0]
                for match in others[module]
                if _belongs_to_module(match, time, name)
                and (match["time"] or not any(_belongs_to_module(match, *other) for other in other_modules))
            }
            files = groups[time, name] + groups.get((time, ""), []) * bool(name)
            modules.append(_create_dumped_module(name or PurePosixPath(module).name, files, other_files))
    # Of the modules with one name, the last overwrote the logs of the others.
    by_order = sorted(modules, key=lambda module: module.snapshots[0].path)
    by_prefix = {str(PurePosixPath(m.snapshots[0].path).parent / f"{m.name}."): m for m in by_order}
    for path in triton_logs:
        if prefix := max(filter(path.startswith, by_prefix), key=len, default=""):
            by_prefix[prefix].others[path.removeprefix(prefix)] = path
    return modules


def _belongs_to_module(file: re.Match[str], time: str, name: str) -> bool:
    is_named = not name or file["rest"].startswith((f"{name}.", f"{name}/", METADATA, "execution_"))
    return is_named and file["time"] in (time, None)


def _create_dumped_module(name: str, files: list[DumpFile], others: dict[str, str]) -> DumpedModule:
    """Sort `files`. Intermediate stage files have no position among numbered ones, so they become attachments."""
    is_numbered = any(file.number is not None for file in files)
    covered = [file for file in files if is_numbered and file.number is None and file.after in _STAGES[1:]]
    others |= {f"{file.after}.txt": file.path for file in covered}
    kept = sorted((file for file in files if file not in covered), key=lambda file: file.order)
    return DumpedModule(name, kept, dict(sorted(others.items())))


def infer_nesting(files: Sequence[DumpFile]) -> list[str | None]:
    """Return each file's pipelines, outermost first. A pipeline run encloses the files between its own."""
    runs: list[list[int]] = []
    latest: dict[str, list[int]] = {}
    for index, file in enumerate(files):
        if file.pipeline:
            if file.pipeline not in latest or file.after == PIPELINE_START:
                runs.append([])
                latest[file.pipeline] = runs[-1]
            latest[file.pipeline].append(index)
    ends = {run[0]: run[-1] for run in runs}
    for run in reversed(runs):
        # A run's last file may announce a nested pipeline that then changes nothing, so that no file closes it.
        following = run[-1] + 1
        if following in ends and files[following].pipeline == files[run[-1]].before != files[run[-1]].pipeline:
            ends[run[0]] = ends[following]
    nesting: list[str | None] = []
    starts: list[int] = []
    for index, file in enumerate(files):
        starts = [start for start in starts if ends[start] >= index] + [index] * (index in ends)
        enclosing = [name for start in starts if (name := files[start].pipeline)]
        nesting.append("/".join(enclosing[: enclosing.index(file.pipeline) + 1]) if file.pipeline else None)
    return nesting


def get_pass_names(files: Sequence[DumpFile], nesting: Sequence[str | None]) -> list[str]:
    """Return the pass that is responsible for each of `files`, given each file's pipelines in `nesting`.

    A change that first appears at a pipeline's start was made by the pass that runs the pipeline. That pass writes the
    next file of the enclosing pipeline. Where there is none, the pipeline's own name stands for it.
    """
    names: list[str] = []
    next_pass_by_pipeline: dict[str | None, str | None] = {}
    for file, pipelines in zip(reversed(files), reversed(nesting)):
        if file.after == PIPELINE_START:
            parent = (pipelines or "").rpartition("/")[0]
            own_name = file.pipeline or file.after
            names.append(next_pass_by_pipeline.get(parent) or _PASS_BY_NESTED_PIPELINE.get(own_name, own_name))
            next_pass_by_pipeline.pop(pipelines, None)
        else:
            names.append(file.after)
            next_pass_by_pipeline[pipelines] = file.after
    return ["input", *reversed(names[:-1])]
