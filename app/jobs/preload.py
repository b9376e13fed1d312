"""The modules that the fork server imports once for all workers."""

import gc

import scipy.special  # noqa: F401

from passlens.app.views.graph import graphviz_layout  # noqa: F401
from passlens.compiler.api.modules import DEFAULT_PASSES, parse_passes

from . import trace_job, upload_validation  # noqa: F401

parse_passes(DEFAULT_PASSES)
gc.freeze()
