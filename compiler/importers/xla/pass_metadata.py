"""Parses `metadata.textproto`, XLA's record of the passes that it ran."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from google.protobuf import text_format

from .file_names import PIPELINE_START
from .protos import create_message


class PassRun(NamedTuple):
    pipeline: str
    seconds: float | None


def read_pass_runs(text: str) -> dict[str, PassRun]:
    """Return the pass runs in `text` by the base name of their dump file, or nothing if `text` is malformed.

    A record's duration includes its nested records. Theirs are subtracted, so that the steps' times add up.
    """
    try:
        records = list(
            text_format.Parse(text, create_message("ModuleMetadata"), allow_unknown_field=True).pass_metadata
        )
    except text_format.ParseError:
        return {}
    self_times, pipelines = [_get_duration_usec(record) for record in records], []
    enclosing: list[int] = []
    for index, record in enumerate(records):
        enclosing = [outer for outer in enclosing if records[outer].end_timestamp_usec > record.start_timestamp_usec]
        if enclosing:
            self_times[enclosing[-1]] -= _get_duration_usec(record)
        enclosing.append(index)
        pipelines.append("/".join(records[outer].pipeline_name.replace(" ", "_") for outer in enclosing))
    return {
        PurePosixPath(path).name: PassRun(pipeline, None if record.pass_name == PIPELINE_START else max(time, 0) / 1e6)
        for record, pipeline, time in zip(records, pipelines, self_times)
        for path in record.dump_filenames[-1:]
    }


def _get_duration_usec(record: Any) -> int:
    return max(int(record.end_timestamp_usec - record.start_timestamp_usec), 0)
