"""Validates an upload before it is queued, so that bad input is rejected at once, with its source position."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from passlens.app.store.runs import NewRun
from passlens.app.views.graph.builder import build_diff_graph
from passlens.app.views.graph.subgraph_selection import GraphRequest
from passlens.compiler.api import InputError
from passlens.compiler.api.inspection import Diff, ModuleIndex
from passlens.compiler.api.modules import parse_passes, parse_target
from passlens.compiler.api.sources import (
    DiscoveredModule,
    Source,
    expand_paths,
    find_expanded_modules,
    is_array_file,
    open_source,
    read_content,
)

MAX_RUNS = 500
MAX_NAME_LENGTH = 200
PREVIEW = "preview"
_EXPORT_MARKER = b'"passlens_export"'
NamedFile = tuple[str, Path]
"""A file's user-facing name, and its path."""


class RunOptions(NamedTuple):
    passes: str
    device: str
    target: str | None


class Submission(NamedTuple):
    files: Mapping[str, Path]
    """Files or directories, by name."""
    scratch_directory: Path
    """Where archives are unpacked. It must exist until the runs are stored."""
    options: RunOptions
    inputs: NamedFile | None = None
    observed: NamedFile | None = None
    module: str | None = None
    """The name or number of the requested module."""
    origin: str | None = None
    """The `RUN:STEP` that the module was taken from."""


class SubmissionPlan(NamedTuple):
    runs: list[NewRun]
    exports: list[NamedFile]
    """The exported runs to import."""


def _is_export(name: str, path: Path) -> bool:
    """Return whether `path` is an exported run, by its content. A damaged one is recognized by its suffix."""
    try:
        with zipfile.ZipFile(path) as archive:
            # ZipFile also opens a tar file whose last member is a zip file.
            is_zip = read_content(path, name, 2) == b"PK"
            return is_zip and "run.json" in archive.namelist() and _EXPORT_MARKER in archive.open("run.json").read(256)
    except zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError:
        return name.endswith(".passlens")


def _remove_exports(expanded: dict[str, dict[str, Path]]) -> list[NamedFile]:
    """Remove the exported runs from `expanded`, along with any entry that held nothing else, and return them."""
    exports: list[NamedFile] = []
    for given_name, files in list(expanded.items()):
        candidates = [name for name in files if len(files) == 1 or name.endswith((".passlens", ".zip"))]
        exports += [(name, files.pop(name)) for name in sorted(candidates) if _is_export(name, files[name])]
        if candidates and not files:
            del expanded[given_name]
    return exports


def _format_run_name(module: DiscoveredModule, upload_names: Iterable[str], is_one_of_several: bool) -> str:
    file = next(iter(module.files))
    if len(module.files) == 1:
        return f"{file}, part {module.part + 1}" if is_one_of_several else file
    parent_name = next(
        (PurePosixPath(name).name for name in upload_names if file.startswith(f"{name.rstrip('/')}/")), ""
    )
    return f"{module.name} in {parent_name}" if parent_name else module.name


def _replace_paths_with_keys(module: DiscoveredModule) -> tuple[DiscoveredModule, dict[str, Path]]:
    """Return `module` with a key in place of each path, and the paths by key. Files are numbered from the oldest."""
    by_age = sorted(module.files.items(), key=lambda item: item[1].stat().st_mtime_ns)
    keys = {name: Path(str(number)) for number, (name, _) in enumerate(by_age)}
    arrays = {
        key: named_file for key, named_file in (("inputs", module.inputs), ("observed", module.observed)) if named_file
    }
    keyed = {key: (name, Path(key)) for key, (name, _) in arrays.items()}
    files = {name: keys[name] for name in module.files}
    paths = {str(keys[name]): path for name, path in module.files.items()}
    paths |= {key: path for key, (_, path) in arrays.items()}
    return replace(module, files=files, inputs=keyed.get("inputs"), observed=keyed.get("observed")), paths


def _build_preview(source: Source) -> dict[str, bytes]:
    """Return the first snapshot's graph as a blob, so that it can be shown before a worker starts the run."""
    module = next(source.snapshots()).module
    if module is None:
        return {}
    outline = ModuleIndex(module)
    return {PREVIEW: build_diff_graph(Diff(outline, outline), [], GraphRequest()).model_dump_json().encode()}


def plan_submission(submission: Submission) -> SubmissionPlan:
    """Return a run for each module in `submission`, and its exports. Any error rejects them all."""
    files, scratch, options, inputs, observed, selector, origin = submission
    passes, target = parse_passes(options.passes), parse_target(options.target) if options.target else 0
    expanded = expand_paths(files, scratch, lambda name, path: is_array_file(name) or _is_export(name, path))
    exports = _remove_exports(expanded)
    modules = find_expanded_modules(expanded, inputs, observed, selector) if expanded or not exports else []
    if not modules and (arrays := inputs or observed):
        raise InputError(f"{arrays[0]} needs a module; an exported run is not executed again")
    if len(modules) + len(exports) > MAX_RUNS:
        raise InputError(f"the upload holds over the limit of {MAX_RUNS} modules; select one with 'module'")
    runs: list[NewRun] = []
    module_counts = Counter(next(iter(module.files)) for module in modules)
    for module in modules:
        name = _format_run_name(module, files, module_counts[next(iter(module.files))] > 1)
        source = open_source(module, passes, target)
        keyed, paths = _replace_paths_with_keys(module)
        stored = {**options._asdict(), "found": keyed.to_json(Path()), "origin": origin, "position": len(runs)}
        runs.append(
            NewRun(name[-MAX_NAME_LENGTH:], stored, paths | ({} if runs else _build_preview(source)), source.step_count)
        )
    return SubmissionPlan(runs, exports)
