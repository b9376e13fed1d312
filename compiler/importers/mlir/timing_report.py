"""Pass times, from the report that `--mlir-timing` prints."""

import re
from collections import defaultdict
from collections.abc import Sequence

from .module_reconstruction import LoggedStep

# The last time in a row is the wall time.
_ROW = re.compile(
    r"^ *(?:[\d.]+ \( *[\d.]+%\) +)*(\d+\.\d+) \( *[\d.]+%\) +(\S.*?) *$"
    r'|"wall": \{"duration": *(\d+\.\d+),[^}\n]*\}, "name": "(.*?)"',
    re.MULTILINE,
)


def parse_pass_times(steps: Sequence[LoggedStep], report: str) -> list[float | None]:
    """Return the seconds of each of `steps` from `report`, or None where unknown.

    A row covers all functions that a pass ran on, and is assigned to the first of their steps. A pass has no times if
    its number of runs in the log differs from its number of rows.
    """
    rows: dict[str, list[float]] = defaultdict(list)
    for row in _ROW.finditer(report):
        rows[row[2] or row[4]].append(float(row[1] or row[3]))
    runs: dict[str, list[int]] = defaultdict(list)
    first_anchors: dict[str, object] = {}
    for index, step in enumerate(steps):
        if step.run is None:
            continue
        anchor = step.run.anchor
        if anchor is None or anchor.operation == "builtin.module":
            first_anchors.clear()
        if anchor is None or first_anchors.setdefault(anchor.operation, anchor) == anchor:
            runs[step.run.title].append(index)
    seconds = {
        index: time
        for title, indices in runs.items()
        if len(indices) == len(rows[title])
        for index, time in zip(indices, rows[title])
    }
    return [seconds.get(index) for index in range(len(steps))]
