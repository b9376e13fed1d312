"""Converts between an operation's declared attributes and the key-value pairs of HLO or MLIR text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from passlens.compiler.dialects.hlo.convolution import DimensionLabels, VectorizedLabels
from passlens.compiler.errors import InvalidIR
from passlens.compiler.ir import Attrs
from passlens.compiler.ir.nodes import Verbatim
from passlens.compiler.ops import Attr, OpDef

from .backend_config import get_outer_attrs, parse_library_call

UNKNOWN: Any = object()
"""A decoder's result for unrecognized syntax. The attribute is then preserved verbatim."""


class AttributeCodec(NamedTuple):
    """The attribute syntax of HLO or MLIR. Its callbacks raise ValueError on malformed text."""

    syntax: Literal["hlo", "mlir"]
    decode: Callable[[Attr, str], Any]
    parse_group: Callable[[str, str], dict[str, str]]
    """Maps the key and text of a structured attribute to the text of each field."""
    unquote: Callable[[str], str]

    def get_path(self, attr: Attr) -> tuple[str, ...]:
        """Return the key of `attr`, followed by its field in a group, or () if this syntax lacks the attribute."""
        key = getattr(attr, self.syntax)
        if key is None:
            return ()
        return tuple((key.rstrip('{}"') or attr.name).split("." if self.syntax == "hlo" else "/"))

    def _pop_attrs(self, declared: Sequence[Attr], raw: dict[str, str]) -> dict[str, Any]:
        """Decode the `declared` attributes and remove them from `raw`. A group with an unknown field stays in `raw`."""
        attrs: dict[str, Any] = {}
        groups: dict[str, dict[str, str]] = {}
        for attr in declared:
            path = self.get_path(attr)
            try:
                if len(path) > 1 and path[0] in raw and path[0] not in groups:
                    groups[path[0]] = self.parse_group(path[0], raw[path[0]])
                entries = groups.get(path[0], {}) if len(path) > 1 else raw
                if path and path[-1] in entries and (value := self.decode(attr, entries[path[-1]])) is not UNKNOWN:
                    attrs[attr.name] = value
                    del entries[path[-1]]
            except (ValueError, OverflowError) as error:
                raise InvalidIR(f"cannot read '{path[0]}': {error}") from None
        for key, fields in groups.items():
            if not fields:
                del raw[key]
        return attrs

    def decode_attrs(self, definition: OpDef, raw: dict[str, str], decoded: Attrs) -> tuple[OpDef, Attrs, Verbatim]:
        """Return the definition, the attributes of `raw` and `decoded`, and the verbatim remainder of `raw`.

        A custom call to a known library target gets the definition of that library call instead of `definition`.
        """
        attrs = {**self._pop_attrs(definition.attrs, raw), **decoded}
        if definition.kind == "custom-call":
            config = raw.get("backend_config", "")
            library = parse_library_call(attrs.get("target", ""), self.unquote(config) if config[:1] == '"' else config)
            if library:
                raw.pop("backend_config", None)
                definition, attrs = library
                attrs |= self._pop_attrs(get_outer_attrs(definition), raw)
        return definition, definition.complete_attrs(attrs), tuple(raw.items())

    def iter_printed_attrs(self, declared: Sequence[Attr], attrs: Attrs) -> Iterator[tuple[tuple[str, ...], Attr, Any]]:
        """Yield the path, declaration and value in `attrs` of each `declared` attribute that this syntax prints."""
        for attr in declared:
            value = attrs[attr.name]
            if (value != attr.default or attr.is_always_written) and (path := self.get_path(attr)):
                yield path, attr, value


def _get_dimension_roles(rank: int) -> list[list[str]]:
    spatial = [str(d) for d in range(rank - 2)]
    return [["b", *spatial, "f"], [*spatial, "i", "o"], ["b", *spatial, "f"]]


def parse_labels(parts: Sequence[Sequence[str]]) -> DimensionLabels:
    """Return the dimension numbers for `parts`, the dimension labels of a convolution's input, kernel and output."""
    vector_label = ["?"] * all("?" in letters for letters in parts)
    roles = _get_dimension_roles(len(parts[0]) - len(vector_label) if parts else 0)
    if len(parts) != 3 or any(sorted(letters) != sorted(named + vector_label) for letters, named in zip(parts, roles)):
        raise ValueError(f"dimension labels {parts} must name each dimension of the input, kernel and output once")
    orders = (tuple(map(letters.index, named)) for letters, named in zip(parts, roles))
    return VectorizedLabels(*orders) if vector_label else DimensionLabels(*orders)


def format_labels(labels: DimensionLabels) -> list[list[str]]:
    """Return the label of each dimension in `labels`, for a convolution's input, kernel and output."""
    rank = len(labels.input) + isinstance(labels, VectorizedLabels)
    named = (dict(zip(order, roles)) for order, roles in zip(labels, _get_dimension_roles(len(labels.input))))
    return [[letters.get(axis, "?") for axis in range(rank)] for letters in named]
