"""Installation of conda-forge programs into the cache directory on first use."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from rattler import Gateway, VirtualPackage, install, solve

from perdure_flow import data_directories
from perdure_flow.errors import SetupError
from perdure_worker.embedded.progress import DownloadProgress, show_progress


def ensure_program(name: str, *, package: str, version: str, build: str = "*") -> Path:
    """Return the path of the executable `name` in `package`, which is installed if necessary.

    Raise `SetupError` if the installation fails.
    """
    prefix = data_directories.get_cache_directory() / "programs" / f"{package}-{version}"
    executable = prefix / "bin" / name
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not executable.exists():
            spec = f"{package} =={version} {build}"
            try:
                # The caller's thread may already be running an event loop.
                with show_progress(f"Installing {package} {version}") as progress, ThreadPoolExecutor(1) as executor:
                    executor.submit(asyncio.run, _install_package(spec, prefix, progress)).result()
            except Exception as error:  # Rattler's exceptions have no common base class.
                raise SetupError(f"could not install {package} {version} from conda-forge: {error}") from error
    return executable


async def _install_package(spec: str, prefix: Path, progress: DownloadProgress) -> None:
    """Install into a staging directory and rename it to `prefix`, so that a partial installation is never used."""
    staging_directory = Path(f"{prefix}.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    gateway = Gateway(cache_dir=staging_directory / "index")
    records = await solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=VirtualPackage.detect())
    progress.total_bytes = sum(record.size or 0 for record in records)
    await install(
        records,
        staging_directory / "prefix",
        cache_dir=staging_directory / "packages",
        alternative_target_prefix=prefix,
        reporter=_DownloadReporter(progress),  # type: ignore[arg-type]  # Rattler calls only the methods that exist.
    )
    shutil.rmtree(prefix, ignore_errors=True)
    (staging_directory / "prefix").rename(prefix)
    shutil.rmtree(staging_directory, ignore_errors=True)


class _DownloadReporter:
    """Sums Rattler's progress callbacks for all packages."""

    def __init__(self, progress: DownloadProgress) -> None:
        self._progress = progress
        self._bytes_by_download: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._bytes_by_download[download_idx] = progress
        self._progress.completed_bytes = sum(self._bytes_by_download.values())
