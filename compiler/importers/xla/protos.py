"""The parts of XLA's protocol buffers that a dump needs. Fields that are not listed are skipped."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

_NUMERIC_FIELDS = {
    "pred": (2, "bool*"),
    "s32": (4, "int32*"),
    "s64": (5, "int64*"),
    "u32": (6, "uint32*"),
    "u64": (7, "uint64*"),
    "f32": (8, "float*"),
    "f64": (9, "double*"),
    "c64": (12, "float*"),
    "c128": (18, "double*"),
}
_BYTES_FIELDS = {
    "u8": 3,
    "f16": 11,
    "bf16": 13,
    "s8": 15,
    "u16": 16,
    "s16": 17,
    "s4": 21,
    "u4": 22,
    "s2": 26,
    "u2": 27,
    "f8e5m2": 19,
    "f8e4m3fn": 20,
    "f8e4m3b11fnuz": 23,
    "f8e5m2fnuz": 24,
    "f8e4m3fnuz": 25,
    "f8e4m3": 28,
    "f8e3m4": 29,
    "f4e2m1fn": 32,
    "f8e8m0fnu": 33,
    "f6e3m2fn": 35,
    "f6e2m3fn": 36,
}
_MESSAGES: Mapping[str, Mapping[str, tuple[int, str]]] = {
    "Layout": {"minor_to_major": (1, "int64*")},
    "Shape": {"dimensions": (3, "int64*"), "layout": (5, "Layout")},
    "Literal": {
        "shape": (1, "Shape"),
        "tuple_literals": (10, "Literal*"),
        **_NUMERIC_FIELDS,
        **{name: (number, "bytes") for name, number in _BYTES_FIELDS.items()},
    },
    "HloSnapshot": {"arguments": (2, "Literal*"), "result": (3, "Literal")},
    "PassRecord": {
        "pass_name": (2, "string"),
        "pipeline_name": (3, "string"),
        "dump_filenames": (4, "string*"),
        "start_timestamp_usec": (8, "int64"),
        "end_timestamp_usec": (9, "int64"),
    },
    "ModuleMetadata": {"pass_metadata": (5, "PassRecord*")},
}
"""Each field's number and type; `*` marks a repeated field. A literal's data field is named after its dtype."""


@cache
def _build_descriptor_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared_type) in fields.items():
            type = declared_type.rstrip("*")
            label = _Field.LABEL_OPTIONAL if type == declared_type else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            field.type = _Field.Type.Value("TYPE_MESSAGE" if type in _MESSAGES else f"TYPE_{type.upper()}")
            if type in _MESSAGES:
                field.type_name = f".{type}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def create_message(name: str) -> Any:
    """Return an empty protobuf message of type `name`."""
    return message_factory.GetMessageClass(_build_descriptor_pool().FindMessageTypeByName(name))()
