"""Atomic replacement of a file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import shutil
lazy import tempfile


@contextmanager
def replace_atomically(
    path: Path, *, mode: int | None = None, before_replace: Callable[[], None] | None = None
) -> Iterator[Path]:
    """Yield a temporary path to write to, and then rename that file to `path`.

    A reader, or a restart after a crash, finds either the old content or all of the new content. If the block raises,
    `path` is unchanged. The new file gets `mode`, or else the permissions of the file that it replaces.

    `before_replace` is called after the slow flush to disk, immediately before the rename, and may raise to prevent it.
    """
    # The directory has mode 0700, so other users cannot open the file before it has its final permissions.
    with tempfile.TemporaryDirectory(prefix=".perdure-", suffix=".partial", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            if mode is not None:
                temporary_path.chmod(mode)
            elif path.exists():
                shutil.copymode(path, temporary_path)
            os.fsync(file.fileno())
        if before_replace is not None:
            before_replace()
        temporary_path.replace(path)
