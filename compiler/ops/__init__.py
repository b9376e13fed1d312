"""The definition of an operation, the verifier, and helpers that dialects share."""

from .definition import Attr, Branch, Loop, OpDef, Trait, Unspecified
from .dialect import DEFINITIONS, MLIR_DEFINITIONS, REGISTRY, Dialect
from .eval_context import Array, EvalContext, Value
from .op_queries import describe_unsupported, get_branch, get_label, get_loop, get_unspecified, has_trait, is_pure
from .verifier import Verifier

__all__ = [
    "DEFINITIONS",
    "MLIR_DEFINITIONS",
    "REGISTRY",
    "Array",
    "Attr",
    "Branch",
    "Dialect",
    "EvalContext",
    "Loop",
    "OpDef",
    "Trait",
    "Unspecified",
    "Value",
    "Verifier",
    "describe_unsupported",
    "get_branch",
    "get_label",
    "get_loop",
    "get_unspecified",
    "has_trait",
    "is_pure",
]
