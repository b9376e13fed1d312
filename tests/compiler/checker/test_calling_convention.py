import numpy as np
import pytest

from passlens.compiler.asm import parse_module
from passlens.compiler.checker.legalize.calling_convention import CallingConvention
from passlens.compiler.errors import SignatureChanged
from passlens.compiler.runtime.execution.program import execute_module
from tests.support import WITHOUT_TF32, evaluate_module

T, M = "tensor<3xf32>", "memref<3xf32>"
X = np.float32([1, 2, 3])


def format_negate(source, target, type=M):
    return f"linalg.negf ins({source} : {type}) outs({target} : {type})"


ON_TENSORS = f"func.func @f(%x: {T}) -> {T} {{\n%y = {format_negate('%x', '%x', T)} -> {T}\nreturn %y : {T} }}"
IN_PLACE = f"func.func @f(%x: {M}) -> {M} {{\n{format_negate('%x', '%x')}\nreturn %x : {M} }}"
WITHOUT_RESULT = f"func.func @f(%x: {M}) {{\n{format_negate('%x', '%x')}\nreturn }}"
ALLOCATING = (
    f"func.func @f(%x: {M}) -> {M} {{\n%y = memref.alloc() : {M}\n{format_negate('%x', '%y')}\nreturn %y : {M} }}"
)
INTO_ARGUMENT = f"func.func @f(%x: {M}, %y: {M}) {{\n{format_negate('%x', '%y')}\nreturn }}"


@pytest.mark.parametrize("texts", [(ON_TENSORS, IN_PLACE, WITHOUT_RESULT), (ON_TENSORS, ALLOCATING, INTO_ARGUMENT)])
def test_outputs_are_equal_across_calling_conventions(texts):
    convention = CallingConvention()
    for text in texts:
        (result,) = evaluate_module(convention.normalize_module(parse_module(text)), X)
        np.testing.assert_array_equal(result, -X)


def test_module_on_tensors_is_unchanged():
    module = parse_module(ON_TENSORS)
    assert CallingConvention().normalize_module(module) is module


def test_writing_read_only_buffer_is_a_fault():
    convention = CallingConvention()
    convention.normalize_module(parse_module(ALLOCATING))
    missing = execute_module(convention.normalize_module(parse_module(IN_PLACE)), WITHOUT_TF32, [X]).missing
    assert missing.is_fault and "writes argument 0 of @f" in missing.reason


def test_changed_argument_types_raise_signature_changed():
    convention = CallingConvention()
    convention.normalize_module(parse_module(ON_TENSORS))
    with pytest.raises(SignatureChanged, match="takes other arguments"):
        convention.normalize_module(parse_module(IN_PLACE.replace("3x", "4x")))
