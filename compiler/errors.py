"""The errors that reach a user. Any other exception that escapes is a bug in Passlens."""

from typing import NamedTuple

_EXCERPT_WIDTH = 160


class PasslensError(Exception):
    """An error whose text is written for the user."""


class SourcePosition(NamedTuple):
    """A position in a user's file; line and column count from 1."""

    file: str
    line: int
    column: int
    text: str

    @classmethod
    def from_offset(cls, file: str, source: str, offset: int) -> "SourcePosition":
        """Return the position of the character at `offset` in `source`, the text of `file`."""
        start = source.rfind("\n", 0, offset) + 1
        end = source.find("\n", offset)
        line = source[start : end if end >= 0 else None]
        return cls(file, source.count("\n", 0, offset) + 1, offset - start + 1, line)

    def format_excerpt(self) -> str:
        """Return the line, truncated to a readable width, with a caret under the column."""
        start_column = max(0, self.column - _EXCERPT_WIDTH * 3 // 4)
        visible_text = "".join(
            c if c.isprintable() else " " for c in self.text[start_column : start_column + _EXCERPT_WIDTH]
        )
        return f"{visible_text}\n{' ' * (self.column - 1 - start_column)}^"


class InputError(PasslensError):
    """The user's file, arrays or options are invalid."""

    def __init__(self, message: str, position: SourcePosition | None = None) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        if self.position is None:
            return self.message
        file, line, column, _ = self.position
        return f"{file}:{line}:{column}: {self.message}\n{self.position.format_excerpt()}"


class InvalidIR(PasslensError):
    """An instruction violates a constraint of its operation."""

    def __init__(self, message: str, instruction: str = "", operand: str = "") -> None:
        super().__init__(message, instruction, operand)
        self.message = message
        self.instruction = instruction
        self.operand = operand
        """The name of the operand at fault, if there is one."""

    def __str__(self) -> str:
        return f"{self.instruction}: {self.message}" if self.instruction else self.message


class PassFailed(PasslensError):
    """A pass crashed or left invalid IR."""


class CannotExecute(PasslensError):
    """A value cannot be computed, because of an unknown operation, an elided constant or a limit."""


class ProgramFault(CannotExecute):
    """The program itself faults at run time, as with an out-of-bounds access."""


class SignatureChanged(CannotExecute):
    """A function's new signature cannot be mapped to its previous one."""


class Declined(Exception):
    """A specialized implementation does not apply. The message says why the general path is used instead."""
