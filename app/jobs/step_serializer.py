"""Serializes checked steps into the blobs that the views read."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from passlens.app.store.blobs import BlobStore
from passlens.compiler.api import InputError
from passlens.compiler.api.inspection import (
    Fingerprinter,
    Liveness,
    PassRecord,
    collect_names,
    count_result_bytes,
    get_ops_by_name,
)
from passlens.compiler.api.modules import HostArray, Module, Op, format_module, serialize_inputs
from passlens.compiler.api.profiling import get_peak_bytes
from passlens.compiler.api.sources import Source
from passlens.compiler.api.tracing import Step

FILE_PREFIX = "file "
"""The name prefix of the source's other files among the first step's attachments."""


def _estimate_peak_bytes(module: Module) -> int | None:
    if not module.entries:
        return None
    body = module.entries[0].body
    return sum(map(count_result_bytes, body.params)) + Liveness(body).compute_peak_bytes(body.ops) or None


class StepSerializer:
    """Serializes one run's steps in order, compressing each blob against that of the previous step."""

    def __init__(self, blobs: BlobStore, source: Source, is_imported: bool) -> None:
        self._blobs, self._source, self._is_imported = blobs, source, is_imported
        self._peak_bytes: int | None = None
        self._has_diverged = False
        self._digester = Fingerprinter()
        self._latest_digests: dict[str, str] = {}
        self._ops: dict[str, Op] | None = None

    def _put_text(self, name: str, content: str) -> None:
        self._latest_digests[name] = self._blobs.put_blob(content.encode(), base_digest=self._latest_digests.get(name))

    def _put_json(self, name: str, content: Any) -> None:
        self._put_text(name, json.dumps(content))

    def _put_module(self, module: Module, original_text: str | None) -> None:
        self._put_text("module", original_text or format_module(module, keep_names=True))
        if module.dialect != "hlo" and not self._is_imported:
            self._put_json("names", collect_names(module))

    def build_summary(self, step: Step) -> dict[str, Any]:
        """Return the fields that the server adds to the report entry of `step`."""
        if step.changed or not step.index:
            self._peak_bytes = get_peak_bytes(step.module) or _estimate_peak_bytes(step.module)
        has_failed = step.snapshot.failure is not None
        return {
            "failed": has_failed,
            "peak_bytes": self._peak_bytes,
            "digest": self._digester.compute_digest(step.module),
        }

    def _iter_source_files(self) -> Iterator[tuple[str, bytes]]:
        for name, text in self._source.attachments.items():
            try:
                yield FILE_PREFIX + name, text().encode()
            except InputError as error:
                yield FILE_PREFIX + name, str(error).encode()

    def _iter_input_files(self, step: Step, inputs: Sequence[HostArray] | None) -> Iterator[tuple[str, bytes]]:
        """Yield the user's inputs for the first step, and generated ones for the step whose divergence they exposed."""
        has_given_inputs = self._source.inputs is not None
        is_first_divergence = step.finding.check == "diverges" and not self._has_diverged
        self._has_diverged |= is_first_divergence
        exposes_divergence = is_first_divergence and (step.finding.is_edge_case or not has_given_inputs)
        if inputs is not None and (exposes_divergence or (not step.index and has_given_inputs)):
            yield "inputs", serialize_inputs(inputs, step.module)

    def store_attachments(self, step: Step, inputs: Sequence[HostArray] | None) -> dict[str, str]:
        """Store the blobs of `step` and return their digests by name.

        `ir` is the displayed text and `module` the text that is parsed again; they are usually the same blob.
        """
        snapshot, before = step.snapshot, self._ops
        original_text = snapshot.text() if snapshot.text else None
        record = PassRecord({}, {}, set(), {}, step.lineage)
        if step.changed or before is None:
            self._put_module(step.module, original_text if snapshot.module else None)
            self._ops = get_ops_by_name(step.module)
            if before is not None:
                record = PassRecord.from_snapshots(before, self._ops, step.lineage, self._is_imported)
        if original_text is None:
            self._latest_digests["ir"] = self._latest_digests["module"]
        else:
            self._put_text("ir", original_text)
        self._put_json("record", record.to_json())
        self._put_json("outputs", [output.to_dict() for output in step.finding.outputs])
        shared = chain(() if step.index else self._iter_source_files(), self._iter_input_files(step, inputs))
        return self._latest_digests | {name: self._blobs.put_blob(content) for name, content in shared}
