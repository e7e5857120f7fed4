"""The `backup` command. It runs on the main thread, so that an interrupt removes its temporary files."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument
lazy from rich import filesize

from perdure.cli import options, output
lazy from perdure.backups.service import create_home_backup
lazy from perdure_worker.settings import Settings


def create_backup(
    file: Annotated[Path, Argument(metavar="FILE", help="The archive to write. An earlier backup is replaced.")],
    as_json: options.Json = False,
) -> None:
    """Back up the store and the embedded Temporal database, without stopping runs."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record = create_home_backup(Settings(), file)
    if as_json:
        output.write_json(record)
    else:
        output.write_text(f"Wrote {record.path} ({filesize.decimal(record.size_bytes)}).")


command = create_backup
