"""The fork server that creates worker processes. It imports `preload` once, so a worker starts in milliseconds."""

import multiprocessing.forkserver

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["passlens.app.jobs.preload"])


def start_fork_server() -> None:
    """Start the fork server without waiting for it, so that its imports overlap with those of the caller."""
    multiprocessing.forkserver.ensure_running()
