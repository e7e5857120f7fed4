"""A private PostgreSQL server on loopback: the system's installation, or else one from conda-forge."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psycopg

_INSTALL_SCRIPT = """
from perdure_worker.embedded.conda_installer import ensure_program
print(ensure_program("pg_ctl", package="postgresql", version="18.6"))
"""
# PostgreSQL refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _find_pg_ctl():
    """Return the path of an installed `pg_ctl`, or None. Debian does not put it on PATH."""
    return max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None) or shutil.which("pg_ctl")


class PostgresServer:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="perdure-postgres-"))
        self.port = find_free_port()
        self._pg_ctl_path = _find_pg_ctl() or self._install_pg_ctl()
        if _USER:
            shutil.chown(self.directory, _USER)
        self._run_pg_ctl("init", "--options=--auth=trust --username=postgres --encoding=UTF8 --locale=C --no-sync")
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)

    def start(self):
        self._run_pg_ctl("start", "--log=log", f"--options=-h 127.0.0.1 -p {self.port} -k {self.directory}")

    def kill(self):
        """Stop with no checkpoint, so that the next start has to recover."""
        if (self.directory / "data/postmaster.pid").exists():
            self._run_pg_ctl("stop", "--mode=immediate")

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def create_database(self):
        """Create an empty database and return its URL."""
        base_url = f"postgresql://postgres@127.0.0.1:{self.port}"
        name = f"d{uuid.uuid4().hex}"
        with psycopg.connect(f"{base_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{base_url}/{name}"

    def _install_pg_ctl(self):
        # Root's cache is not readable by other users, and the programs cannot be moved once installed.
        cache_environment = {"XDG_CACHE_HOME": str(self.directory)} if _USER else {}
        return subprocess.check_output(
            [sys.executable, "-c", _INSTALL_SCRIPT], env=os.environ | cache_environment, text=True
        ).strip()

    def _run_pg_ctl(self, *arguments):
        command = [self._pg_ctl_path, "--pgdata=data", "--timeout=180", *arguments]
        result = subprocess.run(command, cwd=self.directory, user=_USER, capture_output=True, text=True)
        assert result.returncode == 0, f"pg_ctl {arguments[0]} failed: {result.stdout}{result.stderr}"
