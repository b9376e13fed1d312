"""Reads facts about a module's parameters from the StableHLO that JAX compiles."""

import re
from typing import Any

_MAX_DEPTH = 8
_PROPAGATING_OPERAND_COUNTS = {
    **dict.fromkeys(("stablehlo.add", "stablehlo.subtract", "stablehlo.multiply"), 2),
    **dict.fromkeys(("stablehlo.divide", "stablehlo.negate", "stablehlo.convert", "sdy.sharding_constraint"), 1),
}
"""A NaN or an infinity in one of this many leading operands makes that element of the result non-finite."""
_IEEE_TENSOR = re.compile(r"[<x]b?f(?:16|32|64)>")


def _get_main(computation: Any) -> Any:
    return next(op for op in computation.body.operations if op.attributes["sym_name"].value == "main")


def list_donated_parameters(computation: Any) -> list[int]:
    """Return the indices of the donated parameters of the MLIR module `computation`."""
    main = _get_main(computation)
    attributes = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    return [i for i, x in enumerate(attributes) if re.search(r"tf\.aliasing_output|jax\.buffer_donor", str(x))]


def find_propagating_parameters(computation: Any) -> list[set[int]]:
    """Return, for each output of `computation`, parameters that make it non-finite whenever they are.

    Weights are such parameters of `weights - rate * gradient`.
    """
    block = _get_main(computation).regions[0].blocks[0]
    parameter_indices = {parameter: index for index, parameter in enumerate(block.arguments)}

    def find_parameters(value: Any, depth: int) -> set[int]:
        if value in parameter_indices:
            return {parameter_indices[value]}
        operand_count = _PROPAGATING_OPERAND_COUNTS.get(value.owner.operation.name)
        if not (operand_count and depth and _IEEE_TENSOR.search(str(value.type))):
            return set()
        operands = list(value.owner.operands)[:operand_count]
        return {index for operand in operands for index in find_parameters(operand, depth - 1)}

    return [find_parameters(value, _MAX_DEPTH) for value in block.operations[len(block.operations) - 1].operands]
