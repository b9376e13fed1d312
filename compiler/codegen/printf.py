"""Translates `gpu.printf` to a `printf` call. The format string is the only module text that reaches CUDA source."""

from collections.abc import Sequence

from passlens.compiler.dialects.mlir.print_ops import CONVERSION

from .expressions import Scalar


def _escape_text(text: str) -> str:
    """Escape or replace each byte of `text` that could end the string, start a conversion or form an identifier."""
    replacements = {ord("%"): "%%", ord("\n"): "\\n", 0: " "}
    safe_bytes = b" .,:;=+-()[]"
    return "".join(
        replacements.get(byte) or (chr(byte) if bytes([byte]).isalnum() or byte in safe_bytes else f"\\{byte:03o}")
        for byte in text.encode(errors="replace")
    )


def format_printf_call(template: str, values: Sequence[Scalar]) -> str:
    """Return the `printf` statement for `template` and `values`, each cast to the type that its conversion expects."""
    parts, arguments, remaining, position = [], [], iter(values), 0
    for match in CONVERSION.finditer(template):
        parts.append(_escape_text(template[position : match.start()]))
        position = match.end()
        if match[0] == "%%":
            parts.append("%%")
            continue
        x, letter = next(remaining), match[2]
        if letter in "eEfFgG" or x.dtype.kind == "float":
            letter = letter if letter in "eEfFgG" else "g"
            arguments.append(f"(double){'(float)' * (x.dtype.bits < 32)}{x.text}")
        elif x.dtype.bits > 32 and letter != "c":
            letter = f"ll{letter}"
            arguments.append(x.format_cast("long long"))
        else:
            arguments.append(x.format_cast("int"))
        parts.append(match[1] + letter)
    literal = '"' + "".join([*parts, _escape_text(template[position:])]) + '"'
    return f"printf({', '.join([literal, *arguments])});"
