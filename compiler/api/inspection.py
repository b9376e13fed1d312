"""Read-only analyses and diffs of snapshots, from which the views are built."""

from passlens.compiler.analysis.fingerprint import Fingerprinter
from passlens.compiler.analysis.liveness import Liveness, count_result_bytes
from passlens.compiler.analysis.module_index import FUNCTION, SCOPE, ModuleIndex, get_defining_name, is_transparent
from passlens.compiler.asm.hlo.module_parser import HloParser
from passlens.compiler.asm.mlir.module_parser import find_instruction_lines, parse_logged_module
from passlens.compiler.dialects.distributed.annotations import get_shardings
from passlens.compiler.diff.change_groups import Change, group_changes
from passlens.compiler.diff.graph_diff import Diff, Status
from passlens.compiler.diff.instruction_history import PassRecord, get_ops_by_name, iter_events, track_instruction_names
from passlens.compiler.diff.name_recovery import collect_names, recover_names, rename_module
from passlens.compiler.diff.name_scopes import compute_scoped_fraction, group_by_scope
from passlens.compiler.diff.text_diff import (
    Row,
    diff_lines,
    find_changed_spans,
    fold_rows,
    pair_rows,
    parse_defined_name,
    split_lines,
)
from passlens.compiler.diff.trace_alignment import Alignment, align_traces
from passlens.compiler.ir.names import get_stem
from passlens.compiler.ops import DEFINITIONS, Trait, get_label, has_trait
