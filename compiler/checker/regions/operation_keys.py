"""Canonical keys of instructions: equal keys and equal operands give equal values in float64."""

from dataclasses import replace
from hashlib import blake2b

from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ops import Trait, has_trait
from passlens.compiler.ops.op_queries import get_semantic_extras
from passlens.compiler.ops.uninterpreted import get_call_identity, is_uninterpreted


def compute_digest(*parts: object) -> str:
    """Return a digest of the `repr` of `parts`, which is the same in every process."""
    return blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def compute_operation_key(op: Op) -> str:
    """Return the key of `op` alone. Names, locations, annotations and the result's layout do not count."""
    if is_uninterpreted(op):
        return compute_digest(get_call_identity(op), op.type)
    digests = [region.digest for region in op.regions]
    if op.attrs.get("channel") and not has_trait(op, Trait.HOST_TRANSFER):
        # A collective's channel id and scheduling options do not affect its value.
        op = replace(op, attrs={**op.attrs, "channel": 1}, extra=tuple(x for x in op.extra if x[0] != "backend_config"))
    return compute_digest(op.kind, op.type, tuple(op.attrs.values()), digests, get_semantic_extras(op))


class OperationKeys:
    """Caches keys for all snapshots of one trace, which share most of their instructions."""

    def __init__(self) -> None:
        self._by_op: dict[Op, str] = {}
        self._by_signature: dict[object, str] = {}
        self._declarations: tuple[tuple[Op, ...], str] = (), ""

    def get_key(self, op: Op, module: Module) -> str:
        """Return the key of `op`, including the functions and declarations of `module` that it may read."""
        key = self._by_op.get(op)
        if key is None:
            signature = op.get_signature()
            key = self._by_signature.get(signature)
            if key is None:
                key = self._by_signature[signature] = compute_operation_key(op)
            self._by_op[op] = key
        if not (op.regions or op.callees or (module.declarations and has_trait(op, Trait.EFFECTS))):
            return key
        callees = [function.body.digest for function in module.find_called_functions(op)]
        declarations = "" if has_trait(op, Trait.COMBINERS) else self._get_declarations_digest(module)
        return compute_digest(key, callees, declarations) if callees or declarations else key

    def _get_declarations_digest(self, module: Module) -> str:
        if self._declarations[0] is not module.declarations:
            ops = module.declarations
            self._declarations = ops, Region((), ops, (), ()).digest if ops else ""
        return self._declarations[1]
