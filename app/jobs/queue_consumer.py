"""Dispatches a team's queue to executor slots, with one Procrastinate worker for each."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import psycopg
import structlog
from procrastinate import App, PsycopgConnector, RetryStrategy
from procrastinate.exceptions import ConnectorException

from passlens.app.store.database import CONNECTION_TIMEOUTS, format_database_error
from passlens.app.store.job_queue import TASK

from .executor_slots import ExecutorSlot
from .supervisor import Supervisor

_POLL_SECONDS = 2
_log = structlog.get_logger()


def _create_app(address: str) -> App:
    parameters = CONNECTION_TIMEOUTS | psycopg.conninfo.conninfo_to_dict(address)
    return App(connector=PsycopgConnector(kwargs=parameters, min_size=1, max_size=2, timeout=_POLL_SECONDS))


async def _run_with_reconnect(address: str, task: Callable[[App], Awaitable[None]], stop: asyncio.Event) -> None:
    """Run `task` until `stop` is set, restarting it after a lost connection, whose error may mask a cancellation."""
    while not stop.is_set():
        try:
            async with _create_app(address).open_async() as app:
                await task(app)
        except (ConnectorException, psycopg.Error) as error:
            _log.warning("the queue cannot be reached", cause=format_database_error(error))
        await asyncio.sleep(1)


def _create_consumer(slot: ExecutorSlot, lease_seconds: float) -> Callable[[App], Awaitable[None]]:
    async def consume_jobs(app: App) -> None:
        @app.task(name=TASK, retry=RetryStrategy(wait=1))
        def execute_run(run_id: str) -> None:
            slot.execute_next_run(run_id)

        await app.run_worker_async(
            queues=list(slot.devices),
            name=slot.id,
            delete_jobs="successful",
            install_signal_handlers=False,
            fetch_job_polling_interval=_POLL_SECONDS,
            update_heartbeat_interval=lease_seconds / 3,
            stalled_worker_timeout=lease_seconds,
        )

    return consume_jobs


def _create_stalled_job_monitor(lease_seconds: float) -> Callable[[App], Awaitable[None]]:
    async def retry_stalled_jobs(app: App) -> None:
        """Retry the jobs of workers that died between fetching a job and claiming its run."""
        while True:
            await asyncio.sleep(lease_seconds / 2)
            for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=lease_seconds):
                # Another worker may have retried it already.
                with suppress(ConnectorException):
                    await app.job_manager.retry_job(job)

    return retry_stalled_jobs


async def _run_consumers(
    address: str, slots: Sequence[ExecutorSlot], lease_seconds: float, on_stop: Callable[[], None]
) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with asyncio.TaskGroup() as group:
        coroutines = [
            _create_stalled_job_monitor(lease_seconds),
            *(_create_consumer(slot, lease_seconds) for slot in slots),
        ]
        tasks = [group.create_task(_run_with_reconnect(address, coroutine, stop)) for coroutine in coroutines]
        try:
            await stop.wait()
        finally:
            stop.set()
            for task in tasks:
                task.cancel()
            on_stop()


def consume_queue(address: str, supervisor: Supervisor) -> None:
    """Execute runs from the queue at `address` on the slots of `supervisor`, until SIGINT or SIGTERM."""
    asyncio.run(_run_consumers(address, supervisor.slots, supervisor.registry.lease_seconds, supervisor.stop_slots))
