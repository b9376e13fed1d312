"""Parsing and printing modules, running passes on them, and reading and writing their arrays."""

from passlens.compiler.analysis.entry_signature import get_input_slots
from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.asm.source_decoding import decode_source, split_parts
from passlens.compiler.importers.staging import read_bytes
from passlens.compiler.ir import Literal, Module, Op, SourceMap, TupleType, Type
from passlens.compiler.ir.lineage import Lineage
from passlens.compiler.passes.pass_manager import (
    DEFAULT_PASSES,
    PASS_NAMES,
    PIPELINES,
    PassResult,
    ScheduledPass,
    find_pass,
    parse_passes,
    run_passes,
)
from passlens.compiler.runtime.inputs.npz import HostArray, bind_arrays, read_npz, serialize_inputs, serialize_npz
from passlens.compiler.runtime.interpreter.devices import open_platform, parse_target
