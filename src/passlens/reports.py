"""The report that the Python API returns. It shows itself in a notebook and in the browser."""

import atexit
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from passlens.compiler.api import PasslensError, tracing
from passlens.compiler.api.modules import Module
from passlens.compiler.api.sources import Arrays, PathOrText, stage_arrays, stage_source

_SERVE_COMMAND = "-c", "from passlens.app.cli import main; main()", "serve", "--port=0"


class Origin(NamedTuple):
    """What a report was made from."""

    source: PathOrText
    arrays: Mapping[str, Arrays | None]
    options: Mapping[str, object]
    """Like `arrays`, by the name of the option of `passlens serve`."""
    directory: TemporaryDirectory[str] | None = None
    """The temporary directory that holds `source`, if any. It lasts as long as the report."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(tracing.Report):
    """The result of tracing one module. Its fields are those of `passlens trace --json`."""

    @classmethod
    def from_report(cls, report: tracing.Report, tracer: tracing.Tracer, origin: Origin) -> Self:
        """Return `report`, which `tracer` made from `origin`, with what displaying it needs."""
        self, finding = cls(**vars(report)), report.main_finding
        vars(self).update(_origin=origin, _module=tracer.steps[finding.step].module if finding else None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __str__(self) -> str:
        return "\n".join([f"{self.verdict}: {self.module}. {self.reason}", *tracing.describe_findings(self)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from .notebook import format_report_html

        module: Module | None = vars(self).get("_module")
        return format_report_html(self, module)

    def show(self) -> str:
        """Open this module in the browser UI, and return its URL. The server lasts as long as this process."""
        origin: Origin | None = vars(self).get("_origin")
        if origin is None:
            raise PasslensError("a copy of a report cannot be shown; call show() on the original")
        directory = TemporaryDirectory(prefix="passlens-")
        scratch = Path(directory.name)
        files = {name: staged[1] for name, x in origin.arrays.items() if (staged := stage_arrays(x, name, scratch))}
        options = {**origin.options, **files, "data": scratch / "store"}
        arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
        command = [sys.executable, *_SERVE_COMMAND, *arguments, "--", str(stage_source(origin.source, scratch)[1])]
        with (scratch / "log").open("w") as log:
            # In a session of its own, the server survives an interrupt of the notebook's kernel.
            server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True)
        atexit.register(_stop_server, server, directory)
        if url := next((line.strip() for line in server.stdout or () if line.startswith("http")), None):
            return url
        server.wait()
        raise PasslensError(f"the server did not start: {(scratch / 'log').read_text().strip()[-300:]}")


def _stop_server(server: subprocess.Popen[str], directory: TemporaryDirectory[str]) -> None:
    server.terminate()
    server.communicate()
    directory.cleanup()
