"""`passlens serve`."""

import gc
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from passlens.app.jobs.executor_slots import open_slots
from passlens.app.jobs.process_pool import get_scratch_directory
from passlens.app.jobs.upload_validation import RunOptions, Submission
from passlens.app.logging_config import start_logging
from passlens.app.store.schema_upgrade import open_store
from passlens.app.store.tables import Run
from passlens.app.web.application import create_app
from passlens.app.web.middleware.authentication import AccessPolicy, is_loopback
from passlens.app.web.schemas import get_run_url
from passlens.app.web.services import Services
from passlens.compiler.api import InputError
from passlens.compiler.api.sources import stage_arrays, stage_source

_SHUTDOWN_TIMEOUT_SECONDS = 3


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {cause}; choose another --host or --port") from None
    # Accepted sockets inherit this; without it each small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}"


class Selection(NamedTuple):
    """What to trace at startup."""

    paths: Sequence[Path]
    inputs: Path | None
    observed: Path | None
    module: str | None


def _submit_paths(services: Services, selection: Selection, options: RunOptions) -> list[Run]:
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        files = dict(stage_source(path, scratch) for path in selection.paths)
        arrays = (
            stage_arrays(selection.inputs, "inputs", scratch),
            stage_arrays(selection.observed, "observed", scratch),
        )
        return services.submit_upload(Submission(files, scratch, options, *arrays, selection.module))


def serve_runs(
    selection: Selection,
    options: RunOptions,
    host: str,
    port: int,
    url: str | None,
    data: Path | None,
    database: str | None,
    worker_count: int,
) -> None:
    """Serve the UI and the API until a signal arrives. `selection` is queued and opened in a browser."""
    start_logging()
    # While one thread parses a snapshot, other requests wait this long for the GIL after each query and file read.
    sys.setswitchinterval(0.0005)
    configured_token = os.environ.get("PASSLENS_TOKEN", "").strip() or None
    token = configured_token or (None if is_loopback(host) and not url else secrets.token_urlsafe(24))
    access, listener = AccessPolicy.from_url(url, token), _create_listener(host, port)
    # uvicorn raises the signal again once it has stopped, and the workers must still be shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    store = open_store(data, database)
    slots = [] if store.is_shared else open_slots(store, worker_count, options.device)
    with suppress(KeyboardInterrupt), closing(Services(store, slots)) as services:
        tempfile.tempdir = str(get_scratch_directory())
        address = _format_address(listener) + access.root
        run_urls = (
            [address + get_run_url(run) for run in _submit_paths(services, selection, options)]
            if selection.paths
            else []
        )
        app = create_app(services, access)
        # A collection holds the GIL: exclude the imported objects, and keep each young generation small.
        gc.freeze()
        gc.set_threshold(20_000, 5, 1000)
        token_lines = [f"Token: {token}"] if token and not configured_token else []
        print(
            f"Passlens is at {address}",
            f"Runs are kept in {store.directory}",
            *token_lines,
            *run_urls,
            sep="\n",
            flush=True,
        )
        if run_urls:
            threading.Thread(
                target=webbrowser.open, args=(run_urls[0] if len(run_urls) == 1 else address,), daemon=True
            ).start()
        server_options: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS, **server_options)).run(
            [listener]
        )
