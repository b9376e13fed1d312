"""Evaluates a whole module once."""

from collections.abc import Sequence

from passlens.compiler.ir import Module
from passlens.compiler.runtime.execution.program import Execution, Program
from passlens.compiler.runtime.execution.value_graph import ValueGraph
from passlens.compiler.runtime.execution.value_numbering import ValueNumberer
from passlens.compiler.runtime.inputs.npz import HostArray


def evaluate_module(module: Module, inputs: Sequence[HostArray], graph: ValueGraph) -> Execution:
    """Evaluate `module` on `inputs` in `graph`. Even in float64, each dot's node keeps its precision on hardware."""
    numberer = ValueNumberer(graph)
    numberer.keeps_dot_precision = True
    return Program(module, inputs, graph, with_printed=True).run(module, numberer)
