"""Resolves HLO `metadata` to source positions, through the module's stack frame tables."""

import re
from functools import cached_property

from passlens.compiler.asm.scanner import STRING
from passlens.compiler.ir import SourceLocation, SourceMap
from passlens.compiler.ir.locations import is_package_file

from .attributes import unquote_string

_FIELD = re.compile(rf"(\w+)=({STRING}|\d{{1,18}})")
_MAX_FRAMES = 200


class HloSources(SourceMap):
    @cached_property
    def _rows(self) -> dict[tuple[str, str], str]:
        rows, table = {}, ""
        for line in filter(None, map(str.strip, self.tables.splitlines())):
            number, _, row = line.partition(" ")
            if row:
                rows[table, number] = row
            else:
                table = number
        return rows

    def _get_fields(self, table: str, number: str | None) -> dict[str, str]:
        return dict(_FIELD.findall(self._rows.get((table, number or ""), "")))

    def _get_position(self, frame_id: str | None) -> tuple[str, dict[str, str]]:
        """Return the quoted file name of a stack frame, and the fields of its position."""
        position = self._get_fields("FileLocations", self._get_fields("StackFrames", frame_id).get("file_location_id"))
        return self._rows.get(("FileNames", position.get("file_name_id", "")), ""), position

    def _get_parent_id(self, frame_id: str) -> int:
        parent_id = self._get_fields("StackFrames", frame_id).get("parent_frame_id", "")
        return int(parent_id) if parent_id.isdigit() else 0

    def _find_caller(self, frame_id: str) -> str | None:
        """Return the `file:line` of the innermost caller of `frame_id` that is not in an installed package."""
        for _ in range(_MAX_FRAMES):
            # The first frame has no parent, which XLA prints as 0 or, with every id one too high, as 1.
            frame_id = str(self._get_parent_id(frame_id) - self._get_parent_id("1"))
            file, position = self._get_position(frame_id)
            if not is_package_file(file):
                return f"{unquote_string(file)}:{position.get('line', 0)}" if file else None
        return None

    def resolve_location(self, location: str) -> SourceLocation:
        """Return the operation name and the source position in the metadata text `location`."""
        fields = dict(_FIELD.findall(location))
        file, position = self._get_position(frame_id := fields.get("stack_frame_id", ""))
        caller = self._find_caller(frame_id) if is_package_file(file) else None
        line, column = (position.get(key) or fields.get(f"source_{key}", "") for key in ("line", "column"))
        line_number, column_number = (int(number) if number.isdigit() else 0 for number in (line, column))
        scope, file = map(unquote_string, (fields.get("op_name", ""), file or fields.get("source_file", "")))
        return SourceLocation(scope, file, line_number, column_number, caller)
