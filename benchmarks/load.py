"""A load test: 20 clients request pages continuously while 100 simultaneous uploads are queued and processed.

Usage: python -m benchmarks.load [--team] [--readers N] [--uploads N]

It starts and stops its own server on loopback, and exits with 1 if a target is missed.
"""

import argparse
import http.client
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.app.postgres import run_cluster
from tests.app.serving import EXAMPLES, Server, run_server, run_worker

TARGET_SECONDS = 0.2
TIMEOUT_SECONDS = 300
MAX_REQUESTS_PER_READER = 50_000
MODULES = [path for path in sorted(EXAMPLES.iterdir()) if path.suffix in (".hlo", ".mlir")]


class Sample(NamedTuple):
    view: str
    seconds: float
    is_error: bool


def warm_up_pages(server: Server) -> list[tuple[str, str]]:
    """Trace some examples on `server`, request each of their views once, and return the views and paths."""
    pages = []
    for path in MODULES[:4]:
        report = server.trace_file(path.read_bytes(), path.name)
        run = f"/runs/{report['id']}"
        pages += [("list", "/api/runs"), ("queue", "/queue"), ("page", run), ("report", f"/api{run}")]
        for step in report["steps"]:
            for view in ("graph", "diff", "changes", "ir") if step["changed"] else ():
                pages.append((view, f"/api{run}/steps/{step['index']}/{view}"))
    for _, path in pages:
        server.get(path).raise_for_status()
    return pages


def request_pages(port: int, pages: list[tuple[str, str]], seed: int, stop: threading.Event) -> list[Sample]:
    """Request random `pages` until `stop` is set. It uses http.client to leave the CPU to the server."""
    rng, samples = random.Random(seed), list[Sample]()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        while not stop.is_set() and len(samples) < MAX_REQUESTS_PER_READER:
            (view, path), start = rng.choice(pages), time.perf_counter()
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            samples.append(Sample(view, time.perf_counter() - start, response.status != 200))
    return samples


def upload_and_wait(server: Server, count: int) -> int:
    """Upload `count` examples, wait for the queue to drain, and return how many runs agree."""
    paths, deadline = [MODULES[n % len(MODULES)] for n in range(count)], time.monotonic() + TIMEOUT_SECONDS
    with ThreadPoolExecutor(count) as threads:
        runs = [*threads.map(lambda path: server.submit_run(path.read_bytes(), path.name), paths)]
    while time.monotonic() < deadline:
        queue = server.read("/api/queue", limit=1)
        if not queue["total"] and not any(worker["run"] for worker in queue["workers"]):
            break
        time.sleep(0.5)
    return sum(server.read(run)["verdict"] == "agrees" for run in runs)


def compute_percentile(samples: list[Sample], rank: int) -> float:
    return statistics.quantiles([sample.seconds for sample in samples], n=100, method="inclusive")[rank - 1]


def measure_load(server: Server, readers: int, uploads: int) -> bool:
    pages, stop, start = warm_up_pages(server), threading.Event(), time.monotonic()
    with ThreadPoolExecutor(readers) as threads:
        futures = [threads.submit(request_pages, server.base_url.port, pages, seed, stop) for seed in range(readers)]
        try:
            agreeing_count = upload_and_wait(server, uploads)
        finally:
            stop.set()
    samples, seconds = [sample for reader in futures for sample in reader.result()], time.monotonic() - start
    errors = sum(sample.is_error for sample in samples)
    print("| View | Requests | Median | 95th percentile |\n|---|---|---|---|")
    for view in (*sorted({sample.view for sample in samples}), "all"):
        view_samples = [sample for sample in samples if view in (sample.view, "all")]
        median, p95 = (compute_percentile(view_samples, rank) * 1000 for rank in (50, 95))
        print(f"| {view} | {len(view_samples):,} | {median:.0f} ms | {p95:.0f} ms |")
    print(f"\n{readers} readers, {errors} errors; {agreeing_count} of {uploads} uploads done, in {seconds:.0f} s")
    return not errors and agreeing_count == uploads and compute_percentile(samples, 95) < TARGET_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--team", action="store_true", help="on PostgreSQL, with `passlens worker`")
    parser.add_argument("--readers", type=int, default=20)
    parser.add_argument("--uploads", type=int, default=100)
    options = parser.parse_args()
    with ExitStack() as stack:
        data, arguments = stack.enter_context(TemporaryDirectory()), []
        if options.team:
            database = stack.enter_context(run_cluster()).create_database()
            stack.enter_context(run_worker(data, database, PASSLENS_LOG="warning"))
            arguments = ["--database", database]
        return (
            0
            if measure_load(stack.enter_context(run_server(data, *arguments)), options.readers, options.uploads)
            else 1
        )


if __name__ == "__main__":
    sys.exit(main())
