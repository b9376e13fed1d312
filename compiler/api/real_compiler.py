"""Diagnoses that run the real compiler. They start a subprocess, so nothing that is served may import this module."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from passlens.compiler.driver.diagnosis.backend_fault import find_backend_fault
from passlens.compiler.driver.diagnosis.workaround import find_workaround
from passlens.compiler.driver.tracer import Tracer
from passlens.compiler.runtime.pjrt.executor import PythonEnvironment
from passlens.compiler.trace.report import Report


class Diagnosis(NamedTuple):
    report: Report
    reproducer_files: dict[str, bytes]
    """For a back-end fault, the files of a bug report, by name."""


def diagnose_fault(tracer: Tracer, environment: PythonEnvironment | None) -> Diagnosis:
    """Return the report of `tracer`, with the faulty kernel and the workaround that the XLA of `environment` shows."""
    report, files = tracer.build_report(), dict[str, bytes]()
    is_hlo_dump = tracer.steps[0].snapshot.file and tracer.steps[0].module.dialect == "hlo"
    if environment is None or not is_hlo_dump or report.verdict not in ("diverges", "backend", "unstable"):
        return Diagnosis(report, files)
    with np.errstate(all="ignore"):
        if report.verdict == "backend":
            fault = find_backend_fault(tracer, environment)
            if isinstance(fault, str):
                report = replace(report, reason=f"{report.reason} No kernel is known to be at fault: {fault}.")
            else:
                report, files = replace(report, first_backend_fault=fault.finding), fault.files
        return Diagnosis(replace(report, workaround=find_workaround(tracer, report, environment)), files)
