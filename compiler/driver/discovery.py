"""Discovers the modules in the user's files, and opens each as a source of snapshots.

Discovery is cheap and opening is expensive, so the server discovers modules on upload and opens each in a worker.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import parse_module
from passlens.compiler.asm.source_decoding import split_parts
from passlens.compiler.errors import InputError
from passlens.compiler.importers.archives import (
    expand_paths,
    read_decompressed_start,
    read_text,
    remove_compression_suffix,
)
from passlens.compiler.importers.builtin_pipeline import create_pipeline_source
from passlens.compiler.importers.matching import attach_lineage
from passlens.compiler.importers.mlir.log import is_log, is_tree_file, parse_log, parse_log_tree
from passlens.compiler.importers.observed_outputs import bind_observed, to_global_signature
from passlens.compiler.importers.xla.dump import XlaDump
from passlens.compiler.importers.xla.file_names import group_by_module, is_dump_file, parse_execution_file_name
from passlens.compiler.ir import Module
from passlens.compiler.passes.pass_manager import ScheduledPass
from passlens.compiler.runtime.inputs.npz import bind_arrays, read_npz
from passlens.compiler.trace.snapshot import Source

Kind = Literal["module", "dump", "log"]
DUMP_FLAGS = "--xla_dump_hlo_pass_re=.* --xla_dump_hlo_as_text --xla_dump_large_constants"
_SNIFF_BYTES = 1 << 22
_MODULE_START = re.compile(rb'^\s*(?:HloModule|ENTRY|module|func\.func|"builtin\.module")[\s(]', re.MULTILINE)
_NUMBERED_USER_FILE = re.compile(r"module_\d+\.(?:hlo|mlir|passlens|zip|tgz|tar(?:\.\w+)?)$")
_MODULE_NAME = re.compile(r'^\s*(?:HloModule %?|module @"?|func\.func (?:\w+ )?@"?)([^\s,"({]+)', re.MULTILINE)


@dataclass(frozen=True)
class DiscoveredModule:
    """The files of one module. They must remain in place while its source is in use."""

    kind: Kind
    name: str
    files: Mapping[str, Path]
    """The paths by their user-visible names."""
    part: int = 0
    """The module's index within its file."""
    inputs: tuple[str, Path] | None = None
    observed: tuple[str, Path] | None = None

    def to_json(self, root: Path | None = None) -> dict[str, Any]:
        """Return the fields as JSON data. Paths under `root` are stored relative to it."""

        def format_path(path: Path) -> str:
            return str(path.relative_to(root) if root and path.is_relative_to(root) else path.absolute())

        files = {name: format_path(path) for name, path in self.files.items()}
        inputs, observed = (given and (given[0], format_path(given[1])) for given in (self.inputs, self.observed))
        return {**vars(self), "files": files, "inputs": inputs, "observed": observed}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], root: Path = Path()) -> "DiscoveredModule":
        """Return the module that `to_json` serialized as `data`, with relative paths under `root`."""
        files = {name: root / path for name, path in data["files"].items()}
        inputs, observed = (data[key] and (data[key][0], root / data[key][1]) for key in ("inputs", "observed"))
        return cls(data["kind"], data["name"], files, data["part"], inputs, observed)


def _list_dumped_modules(files: Mapping[str, Path]) -> list[DiscoveredModule]:
    """Return the modules of the XLA dump in `files`, largest first."""
    modules = group_by_module(files)
    modules.sort(key=lambda module: (-files[module.snapshots[0].path].stat().st_size, module.snapshots[0].path))
    file_names = ([*(file.path for file in module.snapshots), *module.others.values()] for module in modules)
    return [
        DiscoveredModule("dump", m.name, {name: files[name] for name in names}) for m, names in zip(modules, file_names)
    ]


@lru_cache(maxsize=1)
def _split_text(text: str, name: str) -> Sequence[str | Source]:
    """Return the modules or logged compilations in `text`. Cached, since each part opens the file again."""
    return parse_log(text, name) if is_log(text) else split_parts(text)


def _load_parts(files: Mapping[str, Path]) -> Sequence[str | Source]:
    name, path = next(iter(files.items()))
    if len(files) == 1:
        return _split_text(read_text(path, name), name)
    return parse_log_tree(
        {name: partial(read_text, path, name) for name, path in files.items()}, name.partition("/")[0]
    )


def _iter_modules(files: Mapping[str, Path]) -> Iterator[DiscoveredModule]:
    """Yield the modules in `files`, which is a single file or a tree of MLIR dumps."""
    for index, part in enumerate(_load_parts(files)):
        if isinstance(part, Source):
            yield DiscoveredModule("log", part.name, files, index)
        else:
            match = _MODULE_NAME.search(part)
            yield DiscoveredModule("module", match[1] if match else PurePosixPath(next(iter(files))).stem, files, index)


def _starts_as_log(path: Path, name: str) -> bool:
    return is_log(read_decompressed_start(path, name, _SNIFF_BYTES).decode(errors="replace"))


def _get_directory(name: str) -> str:
    """Return the prefix of `name` up to and including its last slash."""
    return name[: name.rfind("/") + 1]


def _find_in_directory(name: str, files: Mapping[str, Path]) -> list[DiscoveredModule]:
    """Return the modules among `files`, the contents of the directory or archive `name`."""
    modules = _find_dumps(files, min_file_count=1 if any(".before_optimizations." in file for file in files) else 2)
    dump_directories = tuple({_get_directory(file) for module in modules for file in module.files})
    others = {file: path for file, path in sorted(files.items()) if not file.startswith(dump_directories)}
    if tree := {file: path for file, path in others.items() if is_tree_file(file) and _starts_as_log(path, file)}:
        modules += _iter_modules(tree)
    for file, path in others.items() if modules else ():
        if file.endswith("_triton.log") and _starts_as_log(path, file):  # which `record` writes beside XLA's dumps
            modules += _iter_modules({file: path})
    if not modules:
        for file, path in others.items():
            # A directory may contain unrelated files, so the suffix must match too.
            plain_name = remove_compression_suffix(file)
            is_text_log = plain_name.endswith((".log", ".txt")) and _starts_as_log(path, file)
            if len(others) == 1 or is_text_log or plain_name.endswith((".hlo", ".mlir")):
                modules += _iter_modules({file: path})
    if not modules:
        raise InputError(f"{name[:200]} holds no XLA dump, no MLIR log and no .hlo or .mlir file")
    return modules


def is_dump_member(name: str) -> bool:
    """Return whether XLA would write a file `name`. `module_1.hlo` and `module_1.tar` are the user's own."""
    return is_dump_file(name) and not _NUMBERED_USER_FILE.search(name)


def _find_dumps(files: Mapping[str, Path], min_file_count: int = 2) -> list[DiscoveredModule]:
    """Return the dumped modules among `files`. A dump's file that is given alone is a module, not a dump."""
    if len(files) < min_file_count or not any(map(is_dump_member, files)):
        return []
    if modules := _list_dumped_modules(files):
        return modules
    raise InputError(f"this dump holds no HLO text; add {DUMP_FLAGS} to XLA_FLAGS")


def _starts_as_module(path: Path, name: str) -> bool:
    return _MODULE_START.search(read_decompressed_start(path, name, _SNIFF_BYTES)) is not None


def _find_in_loose_files(files: Mapping[str, Path]) -> list[DiscoveredModule]:
    """Return the modules among `files`, each of which was given by name."""
    dump_files = {name: path for name, path in files.items() if is_dump_member(name)}
    modules = _find_dumps(dump_files)
    dump_directories = tuple({_get_directory(name) for name in dump_files}) if modules else ()
    others = {name: path for name, path in sorted(files.items()) if not (modules and name in dump_files)}
    if tree := {name: path for name, path in others.items() if is_tree_file(name) and _starts_as_log(path, name)}:
        modules += _iter_modules(tree)
    for name, path in others.items():
        # `dump/*` also matches whatever else is in the dump's directory.
        is_beside_dump = _get_directory(name) in dump_directories
        if name not in tree and (not is_beside_dump or _starts_as_module(path, name) or _starts_as_log(path, name)):
            modules += _iter_modules({name: path})
    return modules


def _get_binding_error(discovered: DiscoveredModule) -> InputError | None:
    """Return the error from binding the arrays of `discovered` to its module, or None if they fit."""
    try:
        open_source(discovered, [], 0)
    except InputError as error:
        return error
    return None


def is_array_file(name: str) -> bool:
    """Return whether `name` is that of a NumPy array file, which is a zip archive that must stay packed."""
    return name.lower().endswith(".npz")


def _find_array_file(module: DiscoveredModule, base_name: str, files: Mapping[str, Path]) -> tuple[str, Path] | None:
    """Return the entry of `files` named `base_name` in the nearest directory that encloses `module`."""
    parts = next(iter(module.files)).split("/")[:-1]
    names = ("/".join([*parts[:count], base_name]) for count in range(len(parts), -1, -1))
    return next(((name, files[name]) for name in names if name in files), None)


def _supply_arrays(
    module: DiscoveredModule,
    inputs: tuple[str, Path] | None,
    observed: tuple[str, Path] | None,
    files: Mapping[str, Path],
) -> DiscoveredModule:
    """Return `module` with `inputs` and `observed`, which default to its directory's array files among `files`."""
    if inputs:
        # The directory's observed outputs belong to other inputs.
        return replace(module, inputs=inputs, observed=observed)
    launch = f"{next(iter(module.files)).removesuffix('.log')}.{module.part}.{module.name}.npz"
    if launch in files and not _get_binding_error(launched := replace(module, inputs=(launch, files[launch]))):
        return launched  # `record` saved the arguments of this Triton compilation
    inputs = _find_array_file(module, "inputs.npz", files)
    return replace(module, inputs=inputs, observed=observed or _find_array_file(module, "observed.npz", files))


def _keep_fitting_arrays(modules: Sequence[DiscoveredModule]) -> list[DiscoveredModule]:
    """Remove the arrays from the modules that they do not fit. Raise InputError if some arrays fit no module."""
    indices_by_arrays = defaultdict(list)
    for index, module in enumerate(modules):
        indices_by_arrays[module.inputs, module.observed].append(index)
    results = list(modules)
    for (inputs, observed), indices in indices_by_arrays.items():
        if len(indices) == 1 or not (inputs or observed):
            continue
        errors = {index: error for index in indices if (error := _get_binding_error(modules[index]))}
        fitting = [modules[index].name for index in indices if index not in errors]
        if not fitting:
            raise errors[indices[0]]
        if observed and len(fitting) > 1:
            names = ", ".join(fitting)[:200]
            raise InputError(f"{observed[0]} fits several modules ({names}); choose one with --module")
        for index in errors:
            results[index] = replace(modules[index], inputs=None, observed=None)
    return results


def _select_modules(modules: Sequence[DiscoveredModule], only: str) -> list[DiscoveredModule]:
    """Return the modules whose name or number is `only`."""
    number = re.compile(rf"(?:^|[/.])module_0*{re.escape(only.removeprefix('module_'))}\.")
    if selected := [module for module in modules if module.name == only or number.search(next(iter(module.files)))]:
        return selected
    names = ", ".join(dict.fromkeys(module.name for module in modules))
    raise InputError(f"there is no module '{only}'; there are {names[:400]}")


def find_expanded_modules(
    expanded: Mapping[str, Mapping[str, Path]],
    inputs: tuple[str, Path] | None = None,
    observed: tuple[str, Path] | None = None,
    only: str | None = None,
) -> list[DiscoveredModule]:
    """Return the modules in `expanded`, a result of `expand_paths`. See `find_modules` for the other parameters."""
    array_files = ((name, path) for files in expanded.values() for name, path in files.items() if is_array_file(name))
    # The arrays that `record` captured are files of their dumped module.
    arrays = {name: path for name, path in array_files if not parse_execution_file_name(name)}
    loose = {name: files[name] for name, files in expanded.items() if name in files and name not in arrays}
    modules = _find_in_loose_files(loose)
    for name, files in expanded.items():
        if name not in files:
            modules += _find_in_directory(name, {file: path for file, path in files.items() if file not in arrays})
    if not modules:
        raise InputError(f"{', '.join(expanded)[:200] or 'the input'} holds no module, XLA dump or MLIR log")
    for name in expanded.keys() & arrays.keys():
        is_beside_dump = _get_directory(name) and any(map(is_dump_member, loose))
        if PurePosixPath(name).name not in ("inputs.npz", "observed.npz") and not is_beside_dump:
            raise InputError(f"{name} holds arrays; give it as the inputs or as the observed outputs")
    selected = modules if only is None else _select_modules(modules, only)
    supplied = [_supply_arrays(module, inputs, observed, arrays) for module in selected]
    if len(selected) < len(modules) and not (inputs or observed):
        # The directory's arrays may be those of a module that `only` excludes.
        supplied = [
            bare if module != bare and _get_binding_error(module) else module
            for module, bare in zip(supplied, selected)
        ]
    return _keep_fitting_arrays(supplied)


def find_modules(
    given: Mapping[str, Path],
    scratch: Path,
    inputs: tuple[str, Path] | None = None,
    observed: tuple[str, Path] | None = None,
    only: str | None = None,
) -> list[DiscoveredModule]:
    """Return the modules in `given`, which maps the names that messages use to files, directories and archives.

    Archives are unpacked under `scratch`. `inputs` and `observed` default to a directory's `inputs.npz` and
    `observed.npz`, and go to the modules that they fit. `only` keeps the modules of that name or number.
    """
    expanded = expand_paths(given, scratch, lambda name, _: is_array_file(name))
    return find_expanded_modules(expanded, inputs, observed, only)


def _with_inferred_lineage(source: Source) -> Source:
    return replace(source, snapshots=lambda: attach_lineage(source.snapshots()))


def _get_first_readable_module(source: Source, name: str) -> Module:
    for snapshot in source.snapshots():
        if snapshot.module:
            return snapshot.module
    raise InputError(f"no snapshot in {name} can be parsed, so the arrays cannot be bound")


def _open_without_arrays(
    discovered: DiscoveredModule, passes: Sequence[ScheduledPass], target: int
) -> tuple[Source, Callable[[], Module]]:
    """Return the source of `discovered`, and a function that returns the module to bind arrays to."""
    if discovered.kind == "dump":
        dump = XlaDump(group_by_module(discovered.files)[0], discovered.files)
        return _with_inferred_lineage(dump.create_source()), dump.parse_first_module
    part, name = _load_parts(discovered.files)[discovered.part], next(iter(discovered.files))
    if isinstance(part, Source):
        return _with_inferred_lineage(part), cache(partial(_get_first_readable_module, part, name))
    module = parse_module(part, name)
    return create_pipeline_source(module, passes, target), lambda: to_global_signature(module)


def open_source(discovered: DiscoveredModule, passes: Sequence[ScheduledPass], target: int) -> Source:
    """Return the source of `discovered`. `passes` and `target` apply only to a module, not to a dump or log."""
    source, get_module = _open_without_arrays(discovered, passes, target)
    if discovered.inputs:
        name, path = discovered.inputs
        arrays = bind_arrays(read_npz(path, name), get_input_slots(get_module().entries), name)
        source = replace(source, inputs=arrays, observed=None, execution=None)
    if discovered.observed:
        name, path = discovered.observed
        if source.inputs is None and get_input_slots(get_module().entries):
            raise InputError(
                f"{name} holds outputs, which cannot be checked without the inputs that produced them; add those"
            )
        source = replace(source, observed=bind_observed(read_npz(path, name), get_module(), name))
    return source
