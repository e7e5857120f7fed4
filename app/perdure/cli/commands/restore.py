"""The `restore` command. It runs on the main thread, so that an interrupt removes its temporary files."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perdure.cli import options, output
lazy from perdure.backups.service import restore_home_backup
lazy from perdure_worker.settings import Settings

_MAX_LISTED_IDS = 20


def restore_backup(
    file: Annotated[Path, Argument(metavar="FILE", help="An archive that `perdure backup` wrote.")],
    repeat_effects: Annotated[
        bool, Option("--repeat-effects", help="Do not ask before side effects that may have run since the backup.")
    ] = False,
    keep_tokens: Annotated[
        bool, Option("--keep-tokens", help="Keep the backup's named tokens, including any that were revoked after it.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Restore a backup into an empty data directory."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record = restore_home_backup(Settings(), file, repeat_effects, keep_tokens)
    if as_json:
        output.write_json(record)
        return
    output.write_text(f"Restored the state of {record.created.astimezone():%Y-%m-%d %H:%M:%S %Z} into {record.home}.")
    if unfinished_ids := [*record.unfinished_batches, *record.unfinished_runs]:
        output.write_text(f"Unfinished, for `perdure resume`: {output.format_list(unfinished_ids, _MAX_LISTED_IDS)}")
    if record.revoked_tokens:
        output.write_text(
            "Revoked the named tokens, since the backup has no record of later revocations:"
            f" {output.format_list(record.revoked_tokens, _MAX_LISTED_IDS)}\n"
            "Create them again, or repeat the restore with --keep-tokens."
        )


command = restore_backup
