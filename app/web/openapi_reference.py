"""Extracts the routes and types that the API reference page lists from the OpenAPI schema."""

import json
import re
from typing import Any, NamedTuple

Schema = dict[str, Any]
_TYPESCRIPT_NAMES = {"integer": "number"}


class TypeExpression(str):
    """A type in TypeScript syntax."""

    @property
    def tokens(self) -> list[str]:
        return re.split(r"(\w+)", self)


class Field(NamedTuple):
    name: str
    type: TypeExpression
    description: str
    usage: str = ""


class ObjectType(NamedTuple):
    description: str
    fields: list[Field]


class Route(NamedTuple):
    method: str
    path: str
    description: str
    fields: list[Field]
    status: str
    response_type: TypeExpression


def _format_type(schema: Schema) -> str:
    match schema:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"anyOf": options}:
            return " | ".join(dict.fromkeys(map(_format_type, options)))
        case {"enum": values}:
            return " | ".join(map(json.dumps, values))
        case {"prefixItems": items}:
            return f"[{', '.join(map(_format_type, items))}]"
        case {"items": item}:
            return f"({item_type})[]" if "|" in (item_type := _format_type(item)) else f"{item_type}[]"
        case {"additionalProperties": value}:
            return f"Record<string, {_format_type(value if isinstance(value, dict) else {})}>"
        case {"contentMediaType": _} | {"format": "binary"}:
            return "File"
    type: str = schema.get("type", "unknown")
    return _TYPESCRIPT_NAMES.get(type, type)


def _build_field(name: str, schema: Schema, location: str = "", is_required: bool = False) -> Field:
    default = f"default {json.dumps(schema['default'])}" if "default" in schema else "optional"
    usage = location and f"{location}, {'required' if is_required else default}."
    return Field(name, TypeExpression(_format_type(schema)), schema.get("description", ""), usage)


def _build_fields(schema: Schema, location: str = "") -> list[Field]:
    required = schema.get("required", ())
    return [
        _build_field(name, member, location, name in required) for name, member in schema.get("properties", {}).items()
    ]


class ApiReference:
    def __init__(self, openapi: Schema) -> None:
        self._schemas: dict[str, Schema] = openapi["components"]["schemas"]
        self.object_types = {
            name: ObjectType(schema.get("description", ""), _build_fields(schema))
            for name, schema in self._schemas.items()
            if not name.startswith("Body_") and "ValidationError" not in name
        }
        self.routes: dict[str, list[Route]] = {}
        for path, methods in openapi["paths"].items():
            for method, operation in methods.items():
                tag = operation.get("tags", ["Server"])[-1]
                self.routes.setdefault(tag, []).append(self._build_route(method.upper(), path, operation))

    def _build_route(self, method: str, path: str, operation: Schema) -> Route:
        parameters = [parameter for parameter in operation.get("parameters", ()) if parameter["in"] != "path"]
        fields = [
            _build_field(parameter["name"], parameter["schema"], parameter["in"], parameter["required"])
            for parameter in parameters
        ]
        for media, body in operation.get("requestBody", {}).get("content", {}).items():
            fields += _build_fields(
                self._schemas.get(_format_type(body["schema"]), {}), "JSON" if "json" in media else "form"
            )
        status, response = next(iter(operation["responses"].items()))
        response_types = (
            _format_type(content["schema"]) if "json" in media else media
            for media, content in response.get("content", {}).items()
        )
        return Route(
            method, path, operation.get("description", ""), fields, status, TypeExpression(", ".join(response_types))
        )
