"""Source locations of instructions in the user's program."""

from typing import NamedTuple


def is_package_file(path: str) -> bool:
    """Return whether the Python file `path` belongs to an installed package."""
    return "site-packages" in path or "dist-packages" in path


class SourceLocation(NamedTuple):
    scope: str = ""
    """The framework's name for the operation, such as `jit(step)/block0/mlp/dot_general`."""
    file: str = ""
    line: int = 0
    column: int = 0
    caller: str | None = None
    """If `file` belongs to an installed package, the `file:line` of the innermost frame that does not."""

    @property
    def user_position(self) -> str | None:
        """The `file:line` of the innermost frame outside installed packages, if that is known."""
        return f"{self.file}:{self.line}" if self.file and not is_package_file(self.file) else self.caller


class SourceMap:
    """Resolves locations lazily. Instructions keep theirs as text, because few are ever requested."""

    def __init__(self, tables: str = "") -> None:
        self.tables = tables
        """The text that locations point into: HLO's stack frame tables, or MLIR's aliases."""
        self.check_positions: dict[str, str] = {}
        """The `file:line` of each `check` instruction, by name."""

    def resolve_location(self, location: str) -> SourceLocation:
        """Return the source location that the text `location` denotes. Subclasses implement each format."""
        return SourceLocation()
