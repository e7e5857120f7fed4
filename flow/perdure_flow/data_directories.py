"""The locations of the data and cache directories, and the creation of private files in them."""

import os
from pathlib import Path

import platformdirs

from perdure_flow.atomic_files import replace_atomically


def get_data_directory() -> Path:
    """Return the directory of all stored data: `PERDURE_HOME`, or the platform's user data directory."""
    return Path(os.environ.get("PERDURE_HOME") or platformdirs.user_data_dir("perdure")).expanduser().absolute()


def get_cache_directory() -> Path:
    """Return the directory of downloaded programs and models."""
    return platformdirs.user_cache_path("perdure")


def create_private_directory(directory: Path) -> Path:
    """Create `directory` if it does not exist, remove other users' access to it, and return it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        directory.chmod(0o700)
    return directory


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` atomically with a file of mode 0600. A crash or a full disk leaves the previous file intact."""
    with replace_atomically(path, mode=0o600) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
