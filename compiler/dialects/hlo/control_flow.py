"""Parameters, tuples, calls and control flow."""

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op, TensorType, TupleType, Type
from passlens.compiler.ir.dtypes import PRED, S32
from passlens.compiler.ir.types import pack_types
from passlens.compiler.ops import REGISTRY, Attr, Branch, Dialect, EvalContext, Loop, Trait, Value
from passlens.compiler.ops.combiners import pack_values
from passlens.compiler.ops.constraints import require, require_param_types, require_result_type
from passlens.compiler.ops.definition import HLO_ONLY

from .dot_precision import get_compiled_body

dialect = Dialect()

_STRUCTURAL = Trait.EXACT | Trait.ANY_TYPES | Trait.DYNAMIC


@dialect.define_op("parameter", traits=_STRUCTURAL | Trait.NO_KERNEL, label="param")
def _infer_parameter_type(op: Op) -> Type:
    return op.type


@dialect.define_op("tuple", syntax="{operands} :result", traits=_STRUCTURAL | Trait.ALIASES | Trait.PACKS)
def _infer_tuple_type(op: Op, *elements: Type) -> Type:
    return TupleType(elements)


@_infer_tuple_type.define_eval
def _evaluate_tuple(ctx: EvalContext, *elements: Value) -> Value:
    return elements


@dialect.define_op(
    "get-tuple-element",
    attrs=[Attr("index", "int")],
    syntax="{operands}[{index}] :function",
    traits=_STRUCTURAL | Trait.ALIASES | Trait.UNPACKS,
    label="element",
)
def _infer_get_tuple_element_type(op: Op, x: Type) -> Type:
    index = op.attrs["index"]
    require(isinstance(x, TupleType) and 0 <= index < len(x.elements), f"the operand {x} has no element {index}")
    assert isinstance(x, TupleType)
    element: Type = x.elements[index]
    return element


@_infer_get_tuple_element_type.define_eval
def _evaluate_get_tuple_element(ctx: EvalContext, x: Value) -> Value:
    return x[ctx.attrs["index"]]


@dialect.define_op(
    "opt-barrier",
    "stablehlo.optimization_barrier",
    syntax="{operands} :pairwise",
    traits=_STRUCTURAL | Trait.ALIASES | Trait.IDENTITY,
)
def _infer_barrier_type(op: Op, *operands: Type) -> Type:
    return pack_types(operands)


@dialect.define_op(
    "domain", HLO_ONLY + "domain", attrs=[Attr("domain", "raw", None)], traits=_STRUCTURAL | Trait.FORWARDS
)
def _infer_domain_type(op: Op, x: Type) -> Type:
    return x


_infer_domain_type.define_eval(lambda ctx, x: x)


@dialect.define_op(
    "add-dependency", "mhlo.add_dependency", syntax="{operands} :function", traits=_STRUCTURAL | Trait.FORWARDS
)
def _infer_add_dependency_type(op: Op, x: Type, token: Type) -> Type:
    return x


_infer_add_dependency_type.define_eval(lambda ctx, x, token: x)


@_infer_barrier_type.define_eval
def _evaluate_barrier(ctx: EvalContext, *operands: Value) -> Value:
    return pack_values(operands)


@dialect.define_op(
    "call",
    "func.call",
    attrs=[Attr("callee", "symbol", hlo="to_apply")],
    syntax="{callee}({operands}) :function",
    traits=_STRUCTURAL | Trait.INLINE,
)
def _infer_call_type(op: Op, *operands: Type) -> Type:
    """The verifier, which has the module, checks the types against the callee's signature."""
    return op.type


@dialect.define_op(
    "stablehlo.composite",
    attrs=[
        Attr("name", "string"),
        Attr("callee", "symbol", mlir="decomposition"),
        Attr("composite_attributes", "raw", None),
        Attr("version", "i32", 0),
    ],
    syntax="{name} {operands} :function",
    traits=_STRUCTURAL | Trait.INLINE,
)
def _infer_composite_type(op: Op, *operands: Type) -> Type:
    return op.type


@_infer_call_type.define_eval
@_infer_composite_type.define_eval
def _evaluate_call(ctx: EvalContext, *operands: Value) -> Value:
    callee = ctx.evaluator.module.functions[ctx.attrs["callee"]]
    if not callee.is_external:
        return ctx.evaluator.run_region(callee.body, operands)
    if callee.name not in REGISTRY.external_functions:
        raise CannotExecute(f"the function @{callee.name} has no body")
    return REGISTRY.external_functions[callee.name].evaluate(ctx, *operands)


@dialect.define_op(
    "fusion",
    "mhlo.fusion",
    attrs=[Attr("kind", "enum", "kLoop", mlir="fusion_kind", enum="fusion_kind", is_always_written=True)],
    regions=("calls",),
    traits=_STRUCTURAL | Trait.FUSION,
)
def _infer_fusion_type(op: Op, *operands: Type) -> Type:
    require_param_types(op.regions[0], operands, "fused computation")
    return op.regions[0].type


@_infer_fusion_type.define_eval
def _evaluate_fusion(ctx: EvalContext, *operands: Value) -> Value:
    return ctx.evaluator.run_region(get_compiled_body(ctx.op), operands, ctx)


@dialect.define_op(
    "while",
    regions=("condition", "body"),
    traits=_STRUCTURAL | Trait.CONTROL_FLOW | Trait.FORWARDS,
    loop=Loop(body=1, condition=0),
)
def _infer_while_type(op: Op, *state: Type) -> Type:
    for region, role, result_type in zip(op.regions, ("condition", "loop body"), (TensorType(PRED), pack_types(state))):
        require_param_types(region, state, role)
        require_result_type(region, result_type, role)
    return pack_types(state)


@_infer_while_type.define_eval
def _evaluate_while(ctx: EvalContext, *state: Value) -> Value:
    while ctx.to_python(ctx.run_region(0, *state)):
        ctx.evaluator.count_iteration(ctx)
        result = ctx.run_region(1, *state)
        state = (result,) if len(state) == 1 else result
    return pack_values(state)


def _infer_conditional_type(op: Op, selector: Type, *operands: Type) -> Type:
    """In HLO each branch has one operand; in MLIR the branches capture their inputs."""
    count = len(op.regions)
    is_valid = (count == 2 and selector == TensorType(PRED)) or (count > 0 and selector == TensorType(S32))
    require(is_valid, f"a selector of type {selector} cannot select among {count} branches")
    require(len(operands) in (0, count), f"{count} branches need {count} operands, not {len(operands)}")
    for index, region in enumerate(op.regions):
        require_param_types(region, operands[index : index + 1], f"branch {index}")
        require_result_type(region, op.type, f"branch {index}")
    return op.type


def _select_region(op: Op, selector: int) -> int:
    """Return the index of the region of `op` that runs: the first for true, and the last for an index out of range."""
    count = len(op.regions)
    return int(not selector) if isinstance(selector, bool) else selector if 0 <= selector < count else count - 1


BRANCH = Branch(_select_region)


def _evaluate_conditional(ctx: EvalContext, *operands: Value) -> Value:
    index = _select_region(ctx.op, ctx.to_python(operands[0]))
    return ctx.run_region(index, *BRANCH.get_arguments(operands, index))


for _kind, _mlir in (("conditional", "stablehlo.case"), ("stablehlo.if", "")):
    _register = dialect.define_op(
        _kind,
        _mlir,
        regions=("branch_computations*",),
        traits=_STRUCTURAL | Trait.CONTROL_FLOW | Trait.FORWARDS,
        branch=BRANCH,
    )
    _register(_infer_conditional_type).define_eval(_evaluate_conditional)
