"""Runs the RUN lines of the files in cases/, in this process."""

import argparse
import re
import shlex
from pathlib import Path

import pytest
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from filecheck.parser import Parser

from passlens.app.cli.commands.opt import print_after_passes
from passlens.compiler.asm import parse_module
from passlens.compiler.asm.source_decoding import split_parts
from passlens.compiler.passes.pass_manager import PASS_NAMES

CASES = sorted((Path(__file__).parent / "cases").iterdir())
RUN = re.compile(r"^// RUN: passlens opt %s(.*?) \| filecheck %s(.*)$", re.MULTILINE)
OPT = argparse.ArgumentParser()
OPT.add_argument("--passes", default="")
OPT.add_argument("--target")
OPT.add_argument("--split-input-file", action="store_true")
OPT.add_argument("--remarks", action="store_true")


def parse_run_lines(path):
    return [(OPT.parse_args(shlex.split(opt)), shlex.split(check)) for opt, check in RUN.findall(path.read_text())]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name)
def test_output_matches_check_lines_and_parses(path, capsys):
    assert parse_run_lines(path)
    for opt, check_options in parse_run_lines(path):
        print_after_passes(path, opt.passes, opt.split_input_file, opt.target, opt.remarks)
        output = capsys.readouterr().out
        options = parse_argv_options(["filecheck", str(path), *check_options])
        assert Matcher(options, FInput("output", output), Parser.from_opts(options)).run() == 0, output
        assert all(map(parse_module, split_parts(output)))


def test_every_pass_has_a_case():
    named = " ".join(opt.passes for path in CASES for opt, _ in parse_run_lines(path))
    assert set(PASS_NAMES) <= set(re.findall(r"[\w-]+", named))
