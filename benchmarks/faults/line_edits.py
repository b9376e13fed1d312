"""Seeded single-line mutations of HLO text that resemble the bugs of a faulty pass."""

import random
import re
from collections.abc import Callable

Edit = Callable[[str, random.Random], str | None]
_CALL = re.compile(r"^(.*? = .*? ([a-z][\w-]*)\()([^()]*)(\).*)$")
_LISTS = r"dimensions|[lr]hs_contracting_dims|[lr]hs_batch_dims|start_index_map|scatter_dims_to_operand_dims"
_NON_COMMUTATIVE = (
    "subtract divide select compare concatenate dot power remainder atan2 clamp dynamic-slice shift-left complex"
)
_OPCODE_FAMILIES = [
    ("add", "subtract", "multiply"),
    ("maximum", "minimum"),
    ("and", "or", "xor"),
    ("tanh", "sine", "cosine", "logistic"),
    ("sqrt", "rsqrt"),
    ("negate", "abs"),
    ("floor", "ceil"),
    ("exponential", "exponential-minus-one"),
    ("log", "log-plus-one"),
    ("shift-right-logical", "shift-right-arithmetic"),
]


def _mutate_random_match(pattern: str, change: Callable[[re.Match[str], random.Random], str]) -> Edit:
    def mutate_line(line: str, rng: random.Random) -> str | None:
        if matches := list(re.finditer(pattern, line.partition(", metadata=")[0])):
            match = rng.choice(matches)
            return line[: match.start()] + change(match, rng) + line[match.end() :]
        return None

    return mutate_line


def swap_operands(line: str, rng: random.Random) -> str | None:
    call = _CALL.match(line)
    if not call or call[2] not in _NON_COMMUTATIVE.split() or re.search("direction=(EQ|NE)", line):
        return None
    operands = call[3].split(", ")
    index = rng.randrange(max(1, len(operands) - 1))
    operands[index : index + 2] = operands[index : index + 2][::-1]
    return call[1] + ", ".join(operands) + call[4]


def replace_opcode(line: str, rng: random.Random) -> str | None:
    call = _CALL.match(line)
    family = next((names for names in _OPCODE_FAMILIES if call and call[2] in names), None)
    return call and family and line.replace(f" {call[2]}(", f" {rng.choice(family)}(")


def _mutate_numbers(match: re.Match[str], rng: random.Random) -> str:
    numbers = [int(number) for number in match[0].split(",")]
    if len(numbers) == 1:
        return str(abs(numbers[0] + rng.choice([-1, 1])))
    return ",".join(map(str, rng.sample(numbers, len(numbers))))


def _shift_bounds(match: re.Match[str], rng: random.Random) -> str:
    offset = rng.choice([-1, 1])
    return f"{int(match[1]) + offset}{match[2]}{int(match[3]) + (offset if match[2] == ':' else -offset)}"


def _mutate_number(match: re.Match[str], rng: random.Random) -> str:
    if re.search(r"= [su]\d", match.string):
        return str(int(match[0]) + rng.choice([-1, 1]))
    return repr(float(match[0]) * rng.choice([0.98, 1.02, -1, 2]) or 0.02)


def mutate_dimension_numbers(line: str, rng: random.Random) -> str | None:
    has_list = re.search(rf"({_LISTS})=\{{\d|iota_dimension", line)
    return has_list and _mutate_random_match(r"(?<=s=\{)\d[\d,]*|(?<=map=\{)\d[\d,]*|(?<=n=)\d", _mutate_numbers)(
        line, rng
    )


def mutate_constant(line: str, rng: random.Random) -> str | None:
    head, call, _ = line.partition(" constant(")
    number = r"(?<=[({ ])-?\d[\d.]*(?:e[-+]\d+)?(?=[,)}])"
    return (
        _mutate_random_match(number, _mutate_number)(line, rng)
        if call and not re.search(r"= (pred|c\d|\()", head)
        else None
    )


EDITS: dict[str, Edit] = {
    "operand order": swap_operands,
    "dimension numbers": mutate_dimension_numbers,
    "layout": _mutate_random_match(r"(?<=\]\{)\d(,\d)+(?=\} (?!parameter))", _mutate_numbers),
    "padding": _mutate_random_match(r"(?<=[=x])(\d+)(_)(\d+)(?=[x_ ,}]|$)", _shift_bounds),
    "slice": _mutate_random_match(r"(?<=\[)(\d+)(:)(\d+)", _shift_bounds),
    "constant": mutate_constant,
    "comparison": _mutate_random_match(
        r"(?<=direction=)\w\w", lambda _, rng: rng.choice(["EQ", "NE", "LT", "LE", "GT", "GE"])
    ),
    "opcode": replace_opcode,
}
