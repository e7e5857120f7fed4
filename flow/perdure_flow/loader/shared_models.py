"""The providers, models and notifications that a `perdure.yaml` declares for all the flows of a project or a user."""

import os
import stat
from pathlib import Path

from pydantic import ValidationError

from perdure_flow import data_directories
from perdure_flow.definition.base import DefinitionModel
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.notifications import Notification
from perdure_flow.errors import FlowError
from perdure_flow.loader.document import read_document
from perdure_flow.loader.flow_loader import explain_validation_errors
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider

SHARED_MODELS_FILE_NAME = "perdure.yaml"
_PROJECT_ROOT_MARKERS = (".git", "pyproject.toml")


class SharedModels(DefinitionModel):
    providers: dict[str, Provider] = {}
    models: dict[str, ModelConfig | str] = {}
    notifications: list[Notification] = []


def load_shared_models(directory: Path) -> SharedModels:
    """Return the providers, models and notifications that the flows in `directory` inherit. Raises FlowError.

    If several files declare a name, the file closest to `directory` takes precedence. Notifications add up.
    """
    shared = SharedModels()
    for path in _list_shared_files(directory):
        declared = _read_shared_models(path)
        shared.providers = declared.providers | shared.providers
        shared.models = declared.models | shared.models
        shared.notifications = _merge_notifications(shared.notifications, declared.notifications)
    return shared


def find_receiver_file(directory: Path, receiver: Notification) -> str | None:
    """Return the path of the file from which the flows in `directory` inherit `receiver`, if any. Raises FlowError."""
    paths = _list_shared_files(directory)
    return next((str(path) for path in paths if receiver in _read_shared_models(path).notifications), None)


def merge_shared_models(flow: Flow) -> Flow:
    """Return `flow` with its inherited providers, models and notifications copied into it.

    Its snapshot then runs in the same way on any worker and at any later time.
    """
    shared = load_shared_models(flow.directory)
    if not (shared.providers or shared.models or shared.notifications):
        return flow
    inherited_notifications = [] if flow.is_internal else shared.notifications
    return flow.model_copy(
        update={
            "providers": shared.providers | flow.providers,
            "models": shared.models | flow.models,
            "notifications": _merge_notifications(flow.notifications, inherited_notifications),
        }
    )


def _merge_notifications(own: list[Notification], inherited: list[Notification]) -> list[Notification]:
    return [*own, *(notification for notification in inherited if notification not in own)]


def _list_shared_files(directory: Path) -> list[Path]:
    """Return the files that the flows in `directory` inherit from, closest first."""
    directories = (*_list_project_directories(directory), data_directories.get_data_directory())
    return [path for parent in directories if os.path.isfile(path := parent / SHARED_MODELS_FILE_NAME)]


def _list_project_directories(directory: Path) -> list[Path]:
    """Return `directory` and its ancestors up to the project root, or only `directory` if it is not in a project.

    A file above the project root may belong to another user, and could send API keys to any URL. For the same reason,
    a shared directory with the sticky bit is not a project root.
    """
    directory = Path(os.path.abspath(directory))
    candidates = [directory, *directory.parents]
    for index, candidate in enumerate(candidates):
        has_marker = any(os.path.exists(candidate / marker) for marker in _PROJECT_ROOT_MARKERS)
        if has_marker and not candidate.stat().st_mode & stat.S_ISVTX:
            return candidates[: index + 1]
    return [directory]


def _read_shared_models(path: Path) -> SharedModels:
    document = read_document(path)
    is_flow_file = isinstance(document.data, dict) and "nodes" in document.data
    if is_flow_file:
        return SharedModels()
    if document.errors:
        raise FlowError(document.errors)
    try:
        shared = SharedModels.model_validate(document.data or {})
    except ValidationError as validation_error:
        explanations = explain_validation_errors(validation_error.errors(), document.data)
        errors = [document.create_error(key_path, message) for key_path, (message, _) in explanations.items()]
        raise FlowError(errors) from None
    errors = [
        document.create_error(("notifications", index, *key_path), message)
        for index, notification in enumerate(shared.notifications)
        for key_path, message in notification.iter_validation_errors()
    ]
    if errors:
        raise FlowError(errors)
    return shared
