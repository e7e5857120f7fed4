"""A private Ollama daemon on loopback, which serves `local/<Hugging Face repository>` models without an API key."""

import hashlib
import re
from pathlib import Path
lazy import shutil

lazy from filelock import FileLock

from perdure_flow import data_directories
from perdure_flow.errors import SetupError
from perdure_worker.embedded.daemon import Daemon, LaunchSpec
from perdure_worker.embedded.ports import Ports
from perdure_worker.guard import LOOPBACK
lazy from perdure_worker.embedded.conda_installer import ensure_program
lazy from perdure_worker.embedded.progress import show_progress
lazy from perdure_worker.local_model import modelfile, weights

OLLAMA_VERSION = "0.24.0"
_DAEMON_NAME = "ollama"
# The proxy's port and Ollama's own. 0 means any port.
_RANDOM_PORTS = (0, 0)
_REPOSITORY_PATTERN = re.compile(r"\w[\w.-]{0,95}/(?P<name>\w[\w.-]{0,95})", re.ASCII)
_MAX_NAME_LENGTH = 64
_TAG_LENGTH = 12


def ensure_model(home: Path, repository: str) -> tuple[str, str]:
    """Return the root URL of a server that has `repository`, and the model's name there. The first use downloads it."""
    model_name = _get_model_name(repository)
    daemon = Daemon(home, _DAEMON_NAME)
    ports = _ensure_daemon(daemon)
    import_marker = _get_models_directory() / "imported" / model_name.replace(":", "-")
    if not import_marker.exists():
        _import_model(daemon, ports, repository, import_marker)
    return f"http://{LOOPBACK}:{ports[0]}", model_name


def restart_if_unguarded(home: Path) -> None:
    """Replace an Ollama daemon that an earlier release left open to other accounts."""
    daemon = Daemon(home, _DAEMON_NAME)
    if daemon.is_unguarded():
        _ensure_daemon(daemon)


def stop_server(home: Path) -> bool:
    """Stop Ollama and return whether it was running."""
    return Daemon(home, _DAEMON_NAME).stop()


def _ensure_daemon(daemon: Daemon) -> Ports:
    return daemon.ensure_running(lambda: daemon.start(_build_launch_spec, _RANDOM_PORTS)).ports


def _get_model_name(repository: str) -> str:
    """Return Ollama's `name:tag` for `repository`.

    The tag is a digest, because Ollama's names are shorter than Hugging Face's and some tags have a special meaning.
    """
    match = _REPOSITORY_PATTERN.fullmatch(repository)
    if not match:
        raise SetupError(
            f"{repository!r} is not a Hugging Face repository; write local/OWNER/NAME, "
            "as in local/HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    digest = hashlib.sha256(repository.lower().encode()).hexdigest()
    return f"{match['name'][:_MAX_NAME_LENGTH].lower()}:{digest[:_TAG_LENGTH]}"


def _get_models_directory() -> Path:
    return data_directories.get_cache_directory() / "models"


def _ensure_executable() -> Path:
    return ensure_program("ollama", package="ollama", version=OLLAMA_VERSION, build="cpu*")


def _build_launch_spec(ports: Ports) -> LaunchSpec:
    environment = {
        "OLLAMA_HOST": f"{LOOPBACK}:{ports[1]}",
        "OLLAMA_MODELS": str(_get_models_directory()),
        "OLLAMA_NO_CLOUD": "1",
        # The Ollama daemon of another data directory may have an import in progress.
        "OLLAMA_NOPRUNE": "1",
    }
    return LaunchSpec([_ensure_executable(), "serve"], "/api/version", environment)


def _import_model(daemon: Daemon, ports: Ports, repository: str, import_marker: Path) -> None:
    """Download `repository`, import it into Ollama, and then create the file `import_marker`."""
    import_marker.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_get_models_directory() / "import.lock"):
        if import_marker.exists():
            return
        # The directory remains after a failure, so that the next attempt has less to download.
        download_directory = _get_models_directory() / "downloads" / import_marker.name
        weight_names = weights.download_config_files(repository, download_directory)
        modelfile_path = download_directory / "Modelfile"
        modelfile_path.write_text(modelfile.build_modelfile(repository, download_directory), encoding="utf-8")
        weights.download_files(repository, weight_names, download_directory, description="the weights")
        command = (_ensure_executable(), "create", _get_model_name(repository), "--file", modelfile_path)
        environment = {**_build_launch_spec(ports).environment, "OLLAMA_HOST": f"{LOOPBACK}:{ports[0]}"}
        try:
            with show_progress(f"Importing {repository}"):
                daemon.run_command(*command, environment=environment)
        except SetupError as error:
            raise SetupError(f"Ollama {OLLAMA_VERSION} cannot import {repository}: {error}") from error
        finally:
            _delete_unused_blobs()
        import_marker.touch()
        shutil.rmtree(download_directory)


def _delete_unused_blobs() -> None:
    """Delete Ollama's copies of the files that it converted, which would double a model's size on disk."""
    models_directory = _get_models_directory()
    manifests = "".join(path.read_text() for path in (models_directory / "manifests").rglob("*") if path.is_file())
    for blob_path in models_directory.glob("blobs/sha256-*"):
        if blob_path.name.removeprefix("sha256-") not in manifests:
            blob_path.unlink()
