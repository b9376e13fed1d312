"""Dialects compose without duplicates, and drivers learn an operation's semantics from its definition."""

import subprocess
import sys

import pytest

from passlens.compiler.analysis.memory_effects import MemoryEffects
from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.errors import InputError
from passlens.compiler.ir import VOID, OpaqueType
from passlens.compiler.ops import DEFINITIONS, REGISTRY, Dialect, Trait, get_branch, get_loop
from tests.dumps import build_dump_hlo, build_environment


def define_negate(dialect):
    return dialect.define_op("negate")(lambda op, x: x)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (define_negate, "operation 'negate'"),
        (lambda dialect: dialect.custom_calls.add_entry(print, "Qr"), "custom call target 'Qr'"),
        (lambda dialect: dialect.parsers.register_handler("toy.op")(print), "parser of 'toy.op'"),
        (lambda dialect: dialect.type_parsers.add_entry(OpaqueType, "!toy.ptr"), "MLIR type '!toy.ptr'"),
    ],
)
def test_duplicate_raises_within_and_across_dialects(register, message):
    first, second = Dialect(), Dialect()
    register(first)
    register(second)
    for register_again in (lambda: Dialect(first, second), lambda: register(first)):
        with pytest.raises(ValueError, match=f"{message} is registered twice"):
            register_again()


def test_second_evaluation_rule_raises():
    with pytest.raises(ValueError, match="'negate' already has an evaluation rule"):
        DEFINITIONS["negate"].define_eval(print)


def test_importing_dialects_changes_no_registry():
    script = """
import passlens.compiler.dialects.mlir.gpu.outlined_kernels
from passlens.compiler.ops import REGISTRY
assert not any(vars(REGISTRY).values())
import passlens.compiler.passes
assert REGISTRY.definitions["memref.store"].writes == (1,)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=build_environment())


@pytest.fixture
def toy_dialect():
    dialect = Dialect()
    traits = Trait.ANY_TYPES | Trait.EFFECTS
    dialect.define_op("toy.view", syntax="{operands} :to", traits=traits | Trait.VIEW, writes=())(lambda op, x: op.type)
    dialect.define_op("toy.copy", syntax="{operands} :operands", traits=traits, writes=(1,))(lambda op, x, y: VOID)
    dialect.type_parsers.add_entry(lambda text: OpaqueType(text.replace(" ", "")), "!toy.ptr")
    REGISTRY.include_dialects(dialect)
    yield
    for name, table in vars(dialect).items():
        for key in table:
            del getattr(REGISTRY, name)[key]


def test_new_dialect_is_parsed_printed_and_analyzed(toy_dialect):
    module = parse_module("""func.func @main(%a: memref<4xf32>, %b: memref<2x2xf32>, %p: !toy.ptr< f32 >) {
      %view = toy.view %b : memref<2x2xf32> to memref<4xf32>
      toy.copy %a, %view : memref<4xf32>, memref<4xf32>
      return
    }""")
    body = module.functions["main"].body
    written = MemoryEffects(module).get_written_values(body)
    assert [param.name in written for param in body.params] == [False, True, False]
    assert "%arg2: !toy.ptr<f32>" in format_module(module)
    assert "toy.copy %arg0, %0 : memref<4xf32>, memref<4xf32>" in format_module(module)


def test_loop_and_branch_interfaces_describe_regions():
    body = (
        parse_module("""func.func @main(%n: index, %x: f32, %c: i1) -> f32 {
      %sum = scf.for %i = %n to %n step %n iter_args(%y = %x) -> f32 { scf.yield %y : f32 }
      %chosen = scf.if %c -> f32 { scf.yield %sum : f32 } else { scf.yield %x : f32 }
      return %chosen : f32
    }""")
        .functions["main"]
        .body
    )
    loop, branch = body.ops
    assert get_loop(loop).has_bound_operands
    assert [get_branch(branch).select_region(branch, selector) for selector in (True, False)] == [0, 1]
    assert get_loop(branch) is get_branch(loop) is None


def test_top_k_of_complex_elements_is_rejected():
    with pytest.raises(InputError, match="cannot order the complex elements"):
        parse_module(build_dump_hlo("c = c64[4] complex(x, x)", "y = (c64[1], s32[1]) topk(c), k=1", size=4))
