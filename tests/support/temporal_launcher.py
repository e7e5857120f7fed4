"""Starts the real Temporal server with a third of the usual CPU time.

At each start the server computes the MD5 digest of `/proc/self/exe`, which has 600 MB, as the build id of its internal
workers. If the dynamic loader starts the server, that path refers to the loader, which has 200 kB.
"""

import shlex
import subprocess
from pathlib import Path

from perdure_worker.embedded import temporal_server
from perdure_worker.embedded.conda_installer import ensure_program

_LAUNCHER_SCRIPT = """#!/bin/sh
[ "$1" = --version ] && echo {version} && exit
exec {loader} {executable} "$@"
"""


def ensure_temporal_executable():
    """Return the path of the `temporal` that Perdure installs for a new data directory."""
    release = temporal_server.CLI_RELEASES[max(temporal_server.CLI_RELEASES)]
    return ensure_program("temporal", package="temporalio-cli", version=release)


def write_launcher(directory):
    """Write a `temporal` script to `directory`, for use on PATH. Do nothing on a system without glibc's loader."""
    loader_path = min(Path("/").glob("lib*/ld-linux-*64.so.*"), default=None)
    if loader_path is None:
        return
    # Perdure identifies the server by its process name, which is the name of this link.
    link_path = directory / "loader" / "temporal"
    link_path.parent.mkdir()
    link_path.symlink_to(loader_path)
    executable = ensure_temporal_executable()
    version = subprocess.check_output([executable, "--version"], text=True).strip()
    values = {"version": version, "loader": link_path, "executable": executable}
    launcher_path = directory / "temporal"
    launcher_path.write_text(_LAUNCHER_SCRIPT.format_map({key: shlex.quote(str(values[key])) for key in values}))
    launcher_path.chmod(0o755)
