"""One attempt at one model call. The caller is responsible for retries, fallbacks and correcting invalid output."""

from perdure_activities.models.client import send_model_request
from perdure_activities.models.endpoint import validate_model_config
from perdure_activities.models.json_extraction import extract_json
from perdure_activities.models.types import GeneratedFile, ModelError, ModelRequest, ModelResponse, ModelUsage

__all__ = [
    "GeneratedFile",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "ModelUsage",
    "extract_json",
    "send_model_request",
    "validate_model_config",
]
