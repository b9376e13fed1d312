"""Helpers that build and evaluate small modules."""

import re

from passlens.compiler.asm import parse_module
from passlens.compiler.runtime.execution.program import execute_module
from tests.operations import expand_short_types
from tests.support import WITHOUT_TF32, evaluate_module


def build_mlir_main(body, params="", rest=""):
    """Return a module whose `main` has `body`, written with short types. The last line gives the result types."""
    results = re.search(r"(?<!\.)return[^:\n]*(?::(.*))?$", body.strip())[1] or ""
    return expand_short_types(f"func.func @main({params}) -> ({results}) {{\n{body}\n}}\n{rest}")


def build_hlo_entry(*lines):
    return "ENTRY main {\n" + "\n".join(f"  {line}" for line in lines) + "\n}\n"


def evaluate_to_lists(text, *inputs, **options):
    return [x.tolist() for x in evaluate_module(text, *inputs, **options)]


def execute_text(text):
    return execute_module(parse_module(text), WITHOUT_TF32)
