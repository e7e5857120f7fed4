"""Fast JSON parsing that tolerates the lone surrogates which models and their users produce."""

import json
import math
from typing import Any

from pydantic_core import from_json

from perdure_flow.surrogates import serialize_json


def parse_provider_json(data: bytes) -> Any:
    """Parse a provider's response body or event. Strings in the result may contain lone surrogates."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError:
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False)


def _parse_finite_float(number: str) -> float:
    value = float(number)
    if not math.isfinite(value):
        raise ValueError(f"{number} is not a number that JSON can hold")
    return value


_DECODER = json.JSONDecoder(parse_float=_parse_finite_float, parse_constant=_parse_finite_float, strict=False)


def parse_model_json(text: str) -> Any:
    """Parse JSON that a model generated into a value that can be stored. Raise ValueError if it is invalid."""
    try:
        return from_json(serialize_json(_DECODER.decode(text)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
