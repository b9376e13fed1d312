"""A cursor over source text with positioned errors, shared by the HLO and MLIR parsers."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from passlens.compiler.errors import InputError, InvalidIR, SourcePosition
from passlens.compiler.limits import INSTRUCTIONS, NESTING

T = TypeVar("T")
STRING = r'"(?:[^"\\\n]|\\.)*+"'
_BLANK = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_DEFINITION = re.compile(r"\n[ \t]*+(?:ROOT )?[%\w][^\s=]*+ =")
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}


@cache
def _compile_delimiters(angles: bool, stops: str) -> re.Pattern[str]:
    brackets = r"|->| >= |[<>]" if angles else ""
    return re.compile(rf'{STRING}|//[^\n]*|/\*.*?\*/{brackets}|[()\[\]{{}}"{re.escape(stops)}]')


class Scanner:
    """A cursor that skips whitespace and comments, so that `pos` is always the start of a token."""

    def __init__(self, text: str, file: str = "", angles: bool = False) -> None:
        self.text, self.file = text, file
        self._angles, self._depth = angles, 0
        self.aliases: dict[str, str] = {}
        """The definitions of MLIR's `#name` and `!name` aliases."""
        self.pos = self.end = 0
        """`end` is the offset after the last consumed token."""
        self.advance_to(0)

    def advance_to(self, position: int) -> None:
        """Move the cursor to the first token at or after the offset `position`."""
        self.end = position
        self.pos = _BLANK.match(self.text, position).end()  # type: ignore[union-attr]

    def create_error(self, message: str, position: int | None = None) -> InputError:
        """Return an InputError with `message` at the offset `position`, or at the cursor by default."""
        if position is None and self.at_end:
            message, position = f"{message}, but the text ends here", len(self.text.rstrip())
        return InputError(
            message, SourcePosition.from_offset(self.file, self.text, self.pos if position is None else position)
        )

    @contextmanager
    def locate_errors(self, position: int) -> Iterator[None]:
        """Re-raise parse and verification errors from the `with` block as InputError at the offset `position`."""
        try:
            yield
        except (InputError, InvalidIR) as error:
            raise self.create_error(error.message, position) from None
        except (ValueError, OverflowError) as error:
            raise self.create_error(str(error), position) from None

    @property
    def at_end(self) -> bool:
        return self.pos == len(self.text)

    @property
    def on_new_line(self) -> bool:
        return self.text.find("\n", self.end, self.pos) >= 0

    def starts_with(self, prefix: str | tuple[str, ...]) -> bool:
        """Return whether the text at the cursor starts with `prefix`, without consuming it."""
        return self.text.startswith(prefix, self.pos)

    def accept_token(self, token: str) -> bool:
        """Consume `token` if it is at the cursor and is not the prefix of a longer word. Return whether it was."""
        if not self.text.startswith(token, self.pos):
            return False
        end = self.pos + len(token)
        following = self.text[end : end + 1]
        if token[-1].isalnum() and (following.isalnum() or following in ("_", ".")):
            return False
        self.advance_to(end)
        return True

    def expect_tokens(self, *tokens: str) -> None:
        """Consume `tokens` in order, or raise an InputError."""
        for token in tokens:
            if not self.accept_token(token):
                raise self.create_error(f"expected '{token}'")

    def accept_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume and return a match of `pattern` at the cursor, or return None."""
        match = pattern.match(self.text, self.pos)
        if match:
            self.advance_to(match.end())
        return match

    def expect_pattern(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        """Consume and return a match of `pattern`, or raise an InputError that names `description`."""
        match = self.accept_pattern(pattern)
        if match is None:
            raise self.create_error(f"expected {description}")
        return match

    def parse_list(self, parse_item: Callable[[], T], closing: str) -> list[T]:
        """Return the results of `parse_item` for each comma-separated item, and consume the `closing` token."""
        items: list[T] = []
        self._depth += 1
        try:
            # Enclosing lists, such as a function's parameters, do not count toward the nesting limit.
            if self._depth > NESTING.value + 2:
                raise self.create_error(NESTING.format_limit_error("this list"))
            while not self.accept_token(closing):
                if items and not self.accept_token(","):
                    raise self.create_error(f"expected ',' or '{closing}'")
                items.append(parse_item())
        finally:
            self._depth -= 1
        return items

    def scan_brackets(self) -> str:
        """Consume and return the text from the opening bracket at the cursor through the matching closing bracket."""
        start, stack, position = self.pos, [self.pos], self.pos + 1
        pattern = _compile_delimiters(self._angles, "")
        while stack:
            match = pattern.search(self.text, position)
            if match is None:
                raise self.create_error(f"this '{self.text[stack[-1]]}' is never closed", stack[-1])
            token, position = match[0], match.end()
            if token in _CLOSING:
                stack.append(match.start())
            elif token == '"':
                raise self.create_error("this string is never closed", match.start())
            elif len(token) == 1 and token != (expected := _CLOSING[self.text[stack.pop()]]):
                raise self.create_error(f"expected '{expected}'", match.start())
        self.advance_to(position)
        return self.text[start:position]

    def scan_until(self, stops: str) -> str:
        """Consume and return the text before one of `stops`, a comment or a closing bracket, at nesting depth 0."""
        start = position = self.pos
        pattern = _compile_delimiters(self._angles, stops)
        while match := pattern.search(self.text, position):
            token, position = match[0], match.end()
            if token in _CLOSING and token not in stops:
                self.pos = match.start()
                self.scan_brackets()
                position = self.end
            elif token == '"':
                raise self.create_error("this string is never closed", match.start())
            elif len(token) == 1 or token[0] == "/":
                break
        text = self.text[start : match.start() if match else None].rstrip()
        self.advance_to(start + len(text))
        return text


def count_instructions(text: str) -> int:
    """Estimate the instruction count of `text` without parsing: its line count, or its definitions above the limit."""
    line_count = text.count("\n")
    return line_count if line_count <= INSTRUCTIONS.value else sum(1 for _ in _DEFINITION.finditer(text))
