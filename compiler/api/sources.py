"""Finding the modules in users' files, and the naming rules of XLA dumps."""

from passlens.compiler.driver.discovery import (
    DUMP_FLAGS,
    DiscoveredModule,
    Kind,
    find_expanded_modules,
    is_array_file,
    is_dump_member,
    open_source,
)
from passlens.compiler.importers.archives import expand_paths, read_content
from passlens.compiler.importers.staging import Arrays, PathOrText, stage_arrays, stage_source
from passlens.compiler.importers.xla.dump import SEVERAL_PASSES
from passlens.compiler.importers.xla.file_names import (
    LAST_STAGE,
    get_module_prefix,
    group_by_module,
    is_dump_file,
    parse_execution_file_name,
)
from passlens.compiler.trace.snapshot import Snapshot, Source, Text
