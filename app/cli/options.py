"""The arguments and options that several commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)
"""Not validated by Click: the code that opens the path reports the error."""
DEVICES = click.Choice(["auto", "cpu", "cuda"])

file = click.argument("file", type=PATH)
paths = click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
inputs = click.option("--inputs", type=PATH, metavar="FILE", help="An .npz file of inputs.  [default: seeded ones]")
observed = click.option("--observed", type=PATH, metavar="FILE", help="An .npz file of the outputs that your run gave.")
module = click.option("--module", metavar="NAME", help="Only the modules of this name or number.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each module.")
fail_on = click.option("--fail-on", type=click.Choice(["drifts"]), help="Exit with 1 when a step drifts.")
split = click.option("--split-input-file", "split", is_flag=True, help="Process each part between '// -----' alone.")
passes = click.option("--passes", default="", metavar="LIST", help="Passes and pipelines: cse,name{option=value}.")
trace_passes = click.option(
    "--passes", metavar="LIST", help="For a module, as in cse,name{option=value}.  [default: optimize,lower]"
)
device = click.option(
    "--device", type=DEVICES, default="auto", help="Where to execute; auto takes a GPU where that helps."
)
target = click.option(
    "--target", metavar="sm_NN", help="The GPU whose arithmetic to reproduce.  [default: the one present, else sm_90]"
)
data = click.option(
    "--data", type=PATH, envvar="PASSLENS_DATA", metavar="DIR", help="Where runs are stored.  [default: per user]"
)
database = click.option(
    "--database", envvar="PASSLENS_DATABASE", metavar="ADDRESS", help="A team's PostgreSQL, as postgresql://..."
)
