"""The format of a backup: a ZIP archive of a data directory's files, with a manifest that lists them."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, is_zipfile

from pydantic import BaseModel, Field, ValidationError

from perdure_flow.data_directories import create_private_directory
from perdure_flow.errors import UsageError
from perdure_flow.truncation import truncate_for_message

STORE_FILE = "store.db"
TEMPORAL_FILE = "temporal/temporal.db"
MANIFEST_FILE = "perdure-backup.json"
_FILE_NAME = re.compile(r"store\.db|(?:(?:temporal|tokens)/\w[\w.-]*)|\w[\w.-]*\.key", re.ASCII)
_MAX_MANIFEST_BYTES = 10_000_000


class Manifest(BaseModel):
    """The archive's index. Later releases must keep these fields, so that this one can report a version mismatch."""

    release: str = Field(pattern=r"^\d{1,9}\.\d{1,9}\.\d{1,9}[\w.+]{0,50}$")
    created: float = Field(ge=0, lt=10**11)
    files: list[str]


def is_backup_file_name(name: str) -> bool:
    """Return whether an archive may contain `name`, a path relative to the data directory."""
    return _FILE_NAME.fullmatch(name) is not None


def is_backup_archive(path: Path) -> bool:
    if not is_zipfile(path):
        return False
    with _open_archive(path) as archive:
        return MANIFEST_FILE in archive.namelist()


def write_archive(path: Path, directory: Path, names: list[str], created: float) -> None:
    """Write the files `names` of `directory` to a new archive of mode 0600, and sync it to disk."""
    manifest = Manifest(release=version("perdure"), created=created, files=names)
    with open(path, "xb", opener=_open_private_file) as file:
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.writestr(MANIFEST_FILE, manifest.model_dump_json())
            for name in names:
                archive.write(directory / name, name)
        file.flush()
        os.fsync(file.fileno())


def extract_archive(path: Path, directory: Path) -> Manifest:
    """Extract the archive at `path` into `directory`, with private modes. Reading a file verifies its checksum."""
    with _open_archive(path) as archive:
        manifest = _read_manifest(path, archive)
        for name in manifest.files:
            create_private_directory((directory / name).parent)
            with archive.open(name) as source, open(directory / name, "wb", opener=_open_private_file) as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.fsync(target.fileno())
    return manifest


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    # zipfile raises RuntimeError for an unknown compression method or encryption, and KeyError for a missing file.
    except (BadZipFile, EOFError, KeyError, RuntimeError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is damaged, truncated or not a Perdure backup: {error}") from None


def _read_manifest(path: Path, archive: ZipFile) -> Manifest:
    with archive.open(MANIFEST_FILE) as file:
        try:
            manifest = Manifest.model_validate_json(file.read(_MAX_MANIFEST_BYTES))
        except ValidationError:
            raise BadZipFile("the manifest is invalid") from None
    installed_release = version("perdure")
    if _parse_release(manifest.release) > _parse_release(installed_release):
        raise UsageError(
            f"{path} was created by Perdure {manifest.release}, which is newer than {installed_release}; upgrade"
        )
    if STORE_FILE not in manifest.files:
        raise BadZipFile(f"the archive has no {STORE_FILE}")
    for name in manifest.files:
        if not is_backup_file_name(name):
            raise BadZipFile(f"the archive has the unexpected file {truncate_for_message(name)!r}")
    return manifest


def _parse_release(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
