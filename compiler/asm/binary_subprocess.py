"""Prints the binary module on standard input as text. `binary.py` runs this file as a subprocess."""

import sys
from importlib import import_module

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue


def _get_first_field(message: bytes) -> bytes:
    """Return field 1 of the serialized `message`, or nothing if it is not a protocol buffer."""
    try:
        return BytesValue.FromString(message).value
    except DecodeError:
        return b""


def _format_hlo(content: bytes) -> str:
    # Field 1 nests: a snapshot holds an HloProto, which holds an HloModuleProto, which holds its name.
    while (inner := _get_first_field(content)).startswith(b"\n"):
        content = inner
    client = import_module("jaxlib.xla_client")
    hlo = client.hlo if hasattr(client, "hlo") else client._xla
    options = hlo.HloPrintOptions()
    options.print_large_constants = True
    return str(hlo.HloModule.from_serialized_hlo_module_proto(content).to_string(options))


def _format_mlir(content: bytes) -> str:
    with import_module("jax.interpreters.mlir").make_ir_context() as context:
        context.allow_unregistered_dialects = True
        if b"vhlo" in content:
            module = import_module("jaxlib.mlir.dialects.stablehlo").deserialize_portable_artifact(context, content)
        else:
            module = import_module("jaxlib.mlir.ir").Module.parse(content)
        return str(module.operation.get_asm(enable_debug_info=True))


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(
            {"hlo": _format_hlo, "mlir": _format_mlir}[sys.argv[1]](sys.stdin.buffer.read()).encode()
        )
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
