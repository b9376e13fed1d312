"""The `passlens` command. Each command imports what it needs when it runs, so that `--help` stays instant."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from passlens.compiler.api import CannotExecute, InputError, Limits, PasslensError, use_limits

from . import options
from .options import DEVICES, PATH
from .system_libraries import explain_missing_library

_WORKERS_HELP = "The number of concurrent runs on the CPU."


@click.group(context_settings={"show_default": True, "max_content_width": 120})
@click.version_option(package_name="passlens")
def cli() -> None:
    """Find the compiler pass that changed your numbers, and whether it is a bug or just rounding."""


@cli.command("serve")
@click.argument("paths", type=PATH, nargs=-1, metavar="[PATH]...")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Off loopback, a token is needed.")
@click.option("--port", default=8765, type=click.IntRange(0, 65535), help="0 takes any free port.")
@options.data
@options.database
@click.option("--url", envvar="PASSLENS_URL", metavar="ADDRESS", help="Its address at a reverse proxy.")
@click.option("--workers", default=2, type=click.IntRange(1, 64), help=_WORKERS_HELP)
@options.inputs
@options.observed
@options.trace_passes
@options.module
@options.device
@options.target
def _serve(
    paths: Sequence[Path],
    host: str,
    port: int,
    data: Path | None,
    database: str | None,
    url: str | None,
    workers: int,
    inputs: Path | None,
    observed: Path | None,
    passes: str | None,
    module: str | None,
    device: str,
    target: str | None,
) -> None:
    """Serve the browser UI and the API. Given paths, trace them and open the result."""
    from passlens.app.jobs.fork_server import start_fork_server

    start_fork_server()
    from passlens.app.jobs.upload_validation import RunOptions
    from passlens.compiler.api.modules import DEFAULT_PASSES

    from .commands.serve import Selection, serve_runs

    run_options = RunOptions(DEFAULT_PASSES if passes is None else passes, device, target)
    serve_runs(Selection(paths, inputs, observed, module), run_options, host, port, url, data, database, workers)


@cli.command("worker")
@options.data
@options.database
@click.option("--workers", default=2, type=click.IntRange(0, 64), help=_WORKERS_HELP)
@click.option("--device", type=DEVICES, default="auto", help="auto takes every free GPU, cuda requires one.")
def _worker(data: Path | None, database: str | None, workers: int, device: str) -> None:
    """Take runs from a team's queue, one to each GPU at a time."""
    from passlens.app.jobs.fork_server import start_fork_server

    start_fork_server()
    from .commands.worker import run_worker

    run_worker(data, database, workers, device)


@cli.command("trace")
@options.paths
@options.inputs
@options.observed
@options.trace_passes
@options.module
@click.option("--save-inputs", type=PATH, metavar="FILE", help="Save the inputs: those that exposed a fault, if any.")
@click.option(
    "--python", metavar="PATH", help="The Python that made the dump, to find a faulty kernel and a workaround."
)
@options.fail_on
@options.as_json
@options.device
@options.target
def _trace(
    paths: Sequence[Path],
    inputs: Path | None,
    observed: Path | None,
    passes: str | None,
    module: str | None,
    save_inputs: Path | None,
    python: str | None,
    fail_on: str | None,
    as_json: bool,
    device: str,
    target: str | None,
) -> None:
    """Execute each snapshot and print the verdict.

    PATH is a module, which goes through the passes; an MLIR log; or an XLA dump's directory, zip or tar. - is standard
    input.
    """
    from .commands.trace import Reporter, iter_sources, trace_sources

    reporter = Reporter(device, target, as_json, fail_on is not None)
    sources = iter_sources(paths, inputs, observed, passes, module, reporter.session)
    sys.exit(trace_sources(sources, save_inputs, python, reporter))


@cli.command("reduce")
@options.paths
@click.option("--output", "-o", type=PATH, required=True, metavar="DIR", help="A new output directory.")
@options.inputs
@options.trace_passes
@options.module
@options.device
@options.target
def _reduce(
    paths: Sequence[Path],
    output: Path,
    inputs: Path | None,
    passes: str | None,
    module: str | None,
    device: str,
    target: str | None,
) -> None:
    """Write the smallest two modules that still disagree, their inputs, and a bug report. PATH is as for trace."""
    from .commands.reduce import reduce_first_divergence
    from .commands.trace import Reporter, iter_sources

    reporter = Reporter(device, target)
    reduce_first_divergence(iter_sources(paths, inputs, None, passes, module, reporter.session), output, reporter)


@cli.command("record", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--output", "-o", type=PATH, metavar="DIR", help="A new dump directory.  [default: a temporary one]")
@options.module
@options.fail_on
@options.as_json
@options.device
@options.target
def _record(
    command: Sequence[str],
    output: Path | None,
    module: str | None,
    fail_on: str | None,
    as_json: bool,
    device: str,
    target: str | None,
) -> None:
    """Run a program with XLA dumping, and trace each module on the inputs and outputs that it really had."""
    from .commands.record import record_command
    from .commands.trace import Reporter

    sys.exit(record_command(command, output, module, Reporter(device, target, as_json, fail_on is not None)))


@cli.command("compare")
@click.argument("paths", type=PATH, nargs=2, metavar="A B")
@options.inputs
@options.trace_passes
@click.option("--other-passes", metavar="LIST", help="B's passes.  [default: A's]")
@options.module
@options.as_json
@options.device
@options.target
def _compare(
    paths: tuple[Path, Path],
    inputs: Path | None,
    passes: str | None,
    other_passes: str | None,
    module: str | None,
    as_json: bool,
    device: str,
    target: str | None,
) -> None:
    """Compare the outputs of two runs, and show the first pass after which they differ. Exits with 1 if they do.

    A is anything that trace takes, and B the same program from another version or with other flags.
    """
    from .commands.compare import compare_paths
    from .commands.trace import Reporter

    pass_lists = passes, passes if other_passes is None else other_passes
    sys.exit(compare_paths(paths, inputs, pass_lists, module, Reporter(device, target, as_json)))


@cli.command("opt")
@options.file
@options.passes
@options.split
@options.target
@click.option("--remarks", is_flag=True, help="End with a comment for each rule that fired or was declined.")
def _opt(file: Path, passes: str, split: bool, target: str | None, remarks: bool) -> None:
    """Print the module after the passes. FILE is HLO or MLIR; - is standard input."""
    from .commands.opt import print_after_passes

    print_after_passes(file, passes, split, target, remarks)


@cli.command("run")
@options.file
@options.passes
@options.inputs
@click.option("--output", type=PATH, metavar="FILE", help="Save the outputs to this .npz file.")
@options.split
@options.device
@options.target
def _run(
    file: Path, passes: str, inputs: Path | None, output: Path | None, split: bool, device: str, target: str | None
) -> None:
    """Execute the module, after the passes, and print its outputs. FILE is as for opt."""
    from .commands.run import run_file

    sys.exit(run_file(file, passes, inputs, output, split, device, target))


@cli.command("passes")
def _passes() -> None:
    """List the passes, their options and the pipelines."""
    from .commands.passes import print_passes

    print_passes()


def main() -> None:
    """Run the command line, and turn each PasslensError into a message and an exit code."""
    # A module is millions of long-lived objects without cycles, which the garbage collector would traverse repeatedly.
    gc.set_threshold(200_000, 20, 100)
    try:
        with use_limits(Limits.from_environment()), explain_missing_library():
            cli(prog_name="passlens")
    except PasslensError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, CannotExecute) else 1)
    finally:
        gc.freeze()  # skips garbage collection at exit
