"""Fuzzes the parsers. A mutated module is rejected with a position, or it round-trips and executes or reports why."""

import random
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from passlens.compiler.asm import format_module, parse_module
from passlens.compiler.checker.legalize.spmd import SpmdNormalizer
from passlens.compiler.errors import CannotExecute, InputError
from passlens.compiler.runtime.execution.program import execute_module
from passlens.compiler.runtime.interpreter import evaluator
from tests.operations import CASES, build_operation_module, build_xla_module
from tests.support import WITHOUT_TF32

TOKEN = re.compile(r"\s+|x(?=[\d?])|[A-Za-z_%][\w.\-]*|\d+|.")
FUZZ_TOKENS = [
    *'{}[]()<>,=:"\\#%@^!?*-x\n\0é',
    "0",
    "1",
    "-1",
    "99",
    "9" * 30,
    "1e999",
    "nan",
    "0x",
    "...",
    "/*",
    "//",
    "true",
]
FUZZ_TOKENS += [
    "f32",
    "pred",
    "i1",
    "c64",
    "token",
    "()",
    "{}",
    "[]",
    "<=",
    "ROOT ",
    "dense<>",
    "tuple<>",
    "?x",
    "loc(",
]
ELEMENT = re.compile(r"(?<![a-wyz])(?:b?f|u?i|[suc])\d+(?=[>\[])")
HLO_TYPES = ["pred", "s2", "u4", "s64", "u64", "bf16", "f64", "c64", "f8e8m0fnu", "f6e2m3fn", "token", "s7"]
MLIR_TYPES = [
    "i1",
    "i2",
    "ui4",
    "ui64",
    "index",
    "bf16",
    "complex<f64>",
    "f4E2M1FN",
    "!quant.uniform<i8:f32, 0.5>",
    "i7",
]


@cache
def load_seed_modules(dialect):
    if dialect == "generic":
        return [build_operation_module(name, 8) for name in CASES]
    if dialect == "custom":
        return [format_module(parse_module(text)) for text in load_seed_modules("generic")]
    convert_to_hlo = pytest.importorskip("tests.programs.xla").convert_to_hlo
    return [
        convert_to_hlo(build_xla_module(name, 8)) for name in CASES if not re.match("dynamic_(i|r|b|p|g)|chlo", name)
    ]


def mutate_module(text, seed_modules, rng):
    tokens = TOKEN.findall(text)
    if rng.random() < 0.3 and (types := ELEMENT.findall(text)):
        old, new = rng.choice(types), rng.choice(HLO_TYPES if "ENTRY" in text else MLIR_TYPES)
        tokens = TOKEN.findall(ELEMENT.sub(lambda match: new if match[0] == old else match[0], text))
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        # Most changes to a number or a word keep the syntax valid, and so reach the verifier.
        predicate = rng.choice([str.isdigit, str.isdigit, str.isalnum, bool])
        index = rng.choice([n for n, token in enumerate(tokens) if predicate(token)] or [0])
        token, pool = tokens[index], TOKEN.findall(rng.choice(seed_modules))
        similar = [t for t in pool if t[0].isdigit() == token[:1].isdigit() and t[0].isalpha() == token[:1].isalpha()]
        similar += ["0", "1", "2", "3", "-1", "", "64"] * (len(similar) // 7) * token.isdigit()
        match rng.randrange(12):
            case 0:
                tokens[index : index + rng.choice([1, 2, 9])] = [""]
            case 1:
                tokens.insert(index, rng.choice(FUZZ_TOKENS))
            case 2:
                tokens[index] = rng.choice(FUZZ_TOKENS)
            case 3:
                tokens[index:index] = tokens[index : index + rng.randrange(12)]
            case 4 | 6 | 7:
                # Replace every occurrence, so that types still match and the shape rules are reached.
                new = rng.choice(similar or FUZZ_TOKENS)
                tokens = [new if t == token else t for t in tokens]
            case 5 if rng.random() < 0.2:
                del tokens[index + 1 :]
            case _:
                tokens[index] = rng.choice(similar or FUZZ_TOKENS)
    return "".join(tokens)


def assert_parses_or_reports_error(text):
    try:
        module = parse_module(text)
    except InputError as error:
        assert error.position or "holds no module" in error.message
        return
    parse_module(format_module(module))
    try:
        execute_module(SpmdNormalizer().normalize_module(module), WITHOUT_TF32)
    except CannotExecute as error:
        assert str(error)


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    monkeypatch.setattr(evaluator, "LOOP_BUDGET", 2000)


@pytest.mark.parametrize("dialect", ["generic", "custom", "hlo"])
@given(seed=st.integers(0, 1 << 32))
def test_mutated_module_round_trips_or_reports_error(dialect, seed):
    rng, texts = random.Random(seed), load_seed_modules(dialect)
    for _ in range(25):
        assert_parses_or_reports_error(mutate_module(rng.choice(texts), texts, rng))


@pytest.mark.parametrize("start", ["", "ENTRY e {\n  x = ", "func.func @f(%x: ", "func.func @f() {\n  %0 = "])
@pytest.mark.parametrize(
    "piece", [*'({[<"% ,\n', "/*", "tuple<", "a.b {", "x = f32[] ", "```\n", 'R"(', "\n  a = (", "loc("]
)
def test_repeated_token_is_rejected(start, piece):
    """A parser with quadratic complexity would not finish on these inputs."""
    with pytest.raises(InputError):
        parse_module(start + piece * 100_000)
