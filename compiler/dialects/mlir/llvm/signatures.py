"""Gives a lowered entry function the signature that it had before `convert-func-to-llvm`."""

from dataclasses import replace

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Function, MemRefType, Op, Region, Type, create_element_op
from passlens.compiler.ir.types import pack_types

from .memory_ops import CAST
from .types import get_member, has_pointer


def _count_fields(type: Type) -> int:
    """Return the number of arguments that one of `type` is lowered to."""
    if not isinstance(type, MemRefType):
        return 1
    return 3 + 2 * len(type.shape) if type.ranked else 2


def _restore_params(body: Region, original: Region) -> tuple[list[Op], list[Op]]:
    """Return the parameters of `original` for `body`, and the instructions that compute its own from them."""
    params, prologue, start = [], [], 0
    for original_param in original.params:
        fields = body.params[start : start + _count_fields(original_param.type)]
        start += len(fields)
        if fields[0].type == original_param.type:
            params.append(fields[0])
            continue
        params.append(Op(f"{fields[0].name}#builtin", "parameter", original_param.type))
        cast = Op(f"{fields[0].name}#fields", CAST, pack_types([field.type for field in fields]), (params[-1].name,))
        if len(fields) == 1:
            prologue.append(replace(cast, name=fields[0].name))
        else:
            prologue += [cast, *(replace(create_element_op(cast, i), name=x.name) for i, x in enumerate(fields))]
    return params, prologue


def _restore_results(body: Region, original: Region) -> list[Op]:
    """Return the instructions that convert the result of `body`; the last ones are the results of `original`."""
    members, names = [], list(body.results)
    if len(original.results) > 1:
        for index in range(len(original.results)):
            type, attrs = get_member(body.type, (index,)).type, {"position": (index,)}
            members.append(Op(f"{body.results[0]}#member{index}", "llvm.extractvalue", type, body.results, attrs))
        names = [member.name for member in members]
    return members + [
        Op(f"{name}#result", CAST, type, (name,)) for name, type in zip(names, original.result_types, strict=True)
    ]


def restore_signature(function: Function, original: Function) -> Function:
    """Return the `llvm.func` `function` with the signature of `original`, or any other `function` unchanged.

    Raise CannotExecute if pointers remain in its signature, since they can be neither generated nor compared.
    """
    body, before = function.body, original.body
    if getattr(function, "op_name", "") != "llvm.func":
        return function
    is_expanded = len(body.params) == sum(_count_fields(param.type) for param in before.params)
    try:
        if is_expanded and (body.result_types != before.result_types or _list_types(body) != _list_types(before)):
            (params, prologue), epilogue = _restore_params(body, before), _restore_results(body, before)
            results = tuple(op.name for op in epilogue if op.kind == CAST)
            ops = (*prologue, *body.ops, *epilogue)
            body = replace(body, params=tuple(params), ops=ops, results=results, result_types=before.result_types)
            function = replace(function, body=body)
    except (ValueError, IndexError):
        raise CannotExecute(f"Passlens does not know how to unpack the results of @{function.name}") from None
    if any(map(has_pointer, [*_list_types(body), *body.result_types])):
        raise CannotExecute(f"@{function.name} takes or returns pointers, and no earlier snapshot gives their memrefs")
    return function


def _list_types(body: Region) -> list[Type]:
    return [param.type for param in body.params]
