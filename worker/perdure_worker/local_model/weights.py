"""Download of the files in a Hugging Face repository that Ollama needs to import its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from perdure_flow.errors import SetupError
from perdure_worker.embedded.progress import DownloadProgress, show_progress

_CONFIG_FILES = {
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
}
_INACCESSIBLE_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def download_config_files(repository: str, directory: Path) -> list[str]:
    """Download the small files of `repository`, which show whether the model is usable. Return the weights' names."""
    with _translate_hub_errors(repository):
        names = [file.rfilename for file in model_info(repository).siblings or []]
    weight_names = [name for name in names if fnmatchcase(name, "model*.safetensors") and "/" not in name]
    if not weight_names or "config.json" not in names:
        raise SetupError(f"{repository} has no model.safetensors with a config.json, which a local model needs")
    download_files(repository, sorted(_CONFIG_FILES.intersection(names)), directory, description="the settings")
    return weight_names


def download_files(repository: str, names: list[str], directory: Path, *, description: str) -> None:
    """Download the files `names` into `directory`, with a progress bar whose title includes `description`."""
    with show_progress(f"Downloading {description} of {repository}") as progress, _translate_hub_errors(repository):
        tqdm_class = _create_tqdm_class(progress)
        for name in names:
            hf_hub_download(repository, name, local_dir=directory, tqdm_class=tqdm_class)


def _create_tqdm_class(progress: DownloadProgress) -> Any:
    """Return a `tqdm_class` for `hf_hub_download` that draws nothing and updates `progress` instead."""

    class ProgressAdapter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            progress.completed_bytes = options.get("initial", 0)
            progress.total_bytes = options.get("total")

        def update(self, n: float | None = 1) -> None:
            progress.completed_bytes += int(n or 0)

    return ProgressAdapter


@contextmanager
def _translate_hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise SetupError(f"{repository} is gated: accept its terms on huggingface.co, and set HF_TOKEN") from error
    except Exception as error:  # The library also propagates the exceptions of its HTTP client and its downloader.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _INACCESSIBLE_STATUSES:
            raise SetupError(f"Hugging Face has no model {repository}, or it is private and needs HF_TOKEN") from error
        raise SetupError(f"could not download {repository} from Hugging Face: {error}") from error
