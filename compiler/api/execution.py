"""Executing one module, outside a trace."""

from passlens.compiler.checker.legalize.calling_convention import CallingConvention
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from passlens.compiler.checker.rounding.checker import RoundingChecker
from passlens.compiler.ops import REGISTRY
from passlens.compiler.runtime.cuda.bound_call import DeviceFault
from passlens.compiler.runtime.execution.error_profile import measure_instruction_errors
from passlens.compiler.runtime.execution.program import Execution, execute_module
from passlens.compiler.runtime.execution.value_capture import CapturedValue, capture_value
from passlens.compiler.runtime.execution.value_graph import Missing
from passlens.compiler.runtime.inputs.dynamic_sizes import is_dynamic_slot
from passlens.compiler.runtime.interpreter.devices import Platform
