"""`passlens worker`."""

from contextlib import closing
from pathlib import Path

from passlens.app.jobs.executor_slots import open_slots
from passlens.app.jobs.supervisor import Supervisor
from passlens.app.logging_config import start_logging
from passlens.app.store.schema_upgrade import open_store
from passlens.compiler.api import InputError


def run_worker(data: Path | None, database: str | None, workers: int, device: str) -> None:
    """Execute runs from the queue in `database` until a signal arrives, on each free GPU and `workers` CPU slots."""
    if not database or not data:
        raise InputError("a worker needs the server's --database and --data; on one machine, `serve` has its own")
    start_logging("info")
    store = open_store(data, database)
    slots = open_slots(store, workers, device)
    if not slots:
        raise InputError("there is no free GPU, and --workers is 0")
    # Imported late, since `open_store` says what to install if Procrastinate is missing.
    from passlens.app.jobs.queue_consumer import consume_queue

    with closing(Supervisor(store, slots)) as supervisor:
        print("Taking runs on", ", ".join(slot.gpu.name if slot.gpu else "CPU" for slot in slots), flush=True)
        consume_queue(database, supervisor)
