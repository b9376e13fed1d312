"""A structural digest of a module, comparable across runs and compiler versions."""

from dataclasses import replace
from hashlib import blake2b

from passlens.compiler.dialects.mlir.gpu.ops import LAUNCH_SIZE_COUNT, KernelParams
from passlens.compiler.ir import Module, Op, Region
from passlens.compiler.ir.types import VOID
from passlens.compiler.ops import Trait, has_trait

_IGNORED_ATTRS = frozenset(
    {"callee", "spelling", "control-predecessors", "frontend_attributes", "origin", "statistics"}
)
"""Attributes that hold only names or annotations."""


def _hash_parts(*parts: bytes) -> bytes:
    return blake2b(b"|".join(parts), digest_size=12).digest()


def _inline_kernel_arguments(launch: Op) -> Op:
    """Return `launch` with a body that captures its arguments, as in MLIR text, which does not keep their order."""
    body, arguments = launch.regions[0], KernelParams.from_launch(launch).arguments
    values = dict(zip((param.name for param in arguments), launch.operands[LAUNCH_SIZE_COUNT:]))
    body = replace(body, params=body.params[: len(body.params) - len(arguments)]).substitute_captures(values)
    return replace(launch, operands=launch.operands[:LAUNCH_SIZE_COUNT], regions=(body,))


class Fingerprinter:
    """Hashes modules, ignoring names, locations and scheduling. Share one across snapshots to reuse its caches."""

    def __init__(self) -> None:
        self._op_digests: dict[Op, bytes] = {}
        self._region_digests: dict[Region, bytes] = {}
        self._function_digests: dict[str, bytes] = {}
        self._latest: tuple[Module, str] | None = None

    def compute_digest(self, module: Module) -> str:
        """Return the hexadecimal digest of the entry functions and declarations of `module`."""
        if self._latest is None or self._latest[0] is not module:
            self._function_digests = {}
            parts = sorted(self._hash_function(module, function.name) for function in module.entries)
            self._latest = (
                module,
                _hash_parts(*parts, self._hash_region(module, Region((), module.declarations, (), ()), {})).hex(),
            )
        return self._latest[1]

    def _hash_function(self, module: Module, name: str) -> bytes:
        if name not in self._function_digests:
            self._function_digests[name] = name.encode()
            if name in module.functions and not module.functions[name].is_external:
                self._function_digests[name] = self._hash_region(module, module.functions[name].body, {})
        return self._function_digests[name]

    def _hash_op(self, op: Op) -> bytes:
        # A convolution's window size follows from its filter's shape, so MLIR text omits it.
        ignored = _IGNORED_ATTRS | {"size"} if "labels" in op.attrs else _IGNORED_ATTRS
        attrs = sorted((key, repr(value)) for key, value in (*op.attrs.items(), *op.extra) if key not in ignored)
        digest = self._op_digests[op] = _hash_parts(repr((op.kind, op.type, op.layout, attrs)).encode())
        return digest

    def _hash_region(self, module: Module, region: Region, outer: dict[str, bytes]) -> bytes:
        if region in self._region_digests:
            return self._region_digests[region]
        op_digests, values = self._op_digests, {name: outer.get(name, b"") for name in region.captures}
        for index, param in enumerate(region.params):
            values[param.name] = _hash_parts(
                op_digests.get(param) or self._hash_op(param), b"%d %d" % (index, len(region.captures))
            )
        hashed_values, effects = [], []
        for original in region.ops:
            is_launch = (
                len(original.operands) > LAUNCH_SIZE_COUNT and original.regions and has_trait(original, Trait.LAUNCH)
            )
            op = _inline_kernel_arguments(original) if is_launch else original
            parts = [op_digests.get(original) or self._hash_op(original), *map(values.__getitem__, op.operands)]
            parts += [self._hash_region(module, nested, values) for nested in op.regions]
            if "callee" in op.attrs:
                parts.append(self._hash_function(module, op.attrs["callee"]))
            values[op.name] = value = _hash_parts(*parts)
            # XLA versions differ in whether they emit get-tuple-element once or at each use.
            if op.kind != "get-tuple-element":
                hashed_values.append(value)
            if op.type == VOID:
                effects.append(value)
        digest = _hash_parts(*sorted(hashed_values), b"", *effects, b"", *(values[name] for name in region.results))
        if not region.captures and not region.callees:
            self._region_digests[region] = digest
        return digest
