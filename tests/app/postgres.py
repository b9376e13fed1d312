"""A real PostgreSQL in a temporary directory, with a Unix socket there."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.app.serving import wait_until


def _find_bin_directory():
    """Return the directory of PostgreSQL's programs, which Debian does not put on the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    return Path(initdb).resolve().parent


class Cluster:
    def __init__(self, directory):
        self._psycopg = pytest.importorskip("psycopg", reason="the extra 'team' is not installed")
        self._directory, self._bin_directory = directory, _find_bin_directory()
        # PostgreSQL refuses to run as root.
        self._user_options = {"user": "nobody", "cwd": directory} if os.geteuid() == 0 else {}
        if self._user_options:
            shutil.chown(directory, "nobody")
        options = ["-D", directory / "data", "-U", "passlens", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self._bin_directory / "initdb", *options], check=True, stdout=subprocess.DEVNULL, **self._user_options
        )
        self._start_server()

    def _start_server(self):
        wait_until(self._try_to_start)

    def _try_to_start(self):
        """Return whether the server started. It exits while processes of a killed server remain."""
        command = [self._bin_directory / "postgres", "-D", self._directory / "data", "-k", self._directory, "-h", ""]
        # SIGKILL loses nothing from the page cache, so fsync would only slow commits and crash recovery.
        command += ["-c", "fsync=off"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._user_options)
        wait_until(lambda: self._process.poll() is not None or self._is_ready())
        return self._process.poll() is None

    def _is_ready(self):
        with suppress(self._psycopg.OperationalError), self._psycopg.connect(self.get_address("postgres")):
            return True

    def get_address(self, name):
        return f"postgresql:///{name}?host={self._directory}&user=passlens"

    def create_database(self):
        name = f"test_{secrets.token_hex(6)}"
        with self._psycopg.connect(self.get_address("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_address(name)

    @contextmanager
    def simulate_outage(self):
        """Send SIGKILL to every process of the cluster, and restart it after the block."""
        main = psutil.Process(self._process.pid)
        main.suspend()
        for process in (*main.children(), main):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        try:
            yield
        finally:
            self._start_server()

    def stop_server(self):
        """Shut down immediately, without the checkpoint of data that is about to be deleted."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


@contextmanager
def run_cluster():
    # pytest's directories are inaccessible to other users, and too long for a socket path.
    # Each database has 300 files, which are far quicker to create and delete in memory.
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 << 30
    with tempfile.TemporaryDirectory(prefix="pg", dir="/dev/shm" if in_memory else None) as directory:
        cluster = Cluster(Path(directory))
        try:
            yield cluster
        finally:
            cluster.stop_server()
