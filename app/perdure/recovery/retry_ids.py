"""The ids of the reruns that `retry` starts. Every process derives the same id, so the store admits only one rerun."""

import hashlib
import re

from perdure.executions.ids import MAX_ID_LENGTH

_DIGEST_LENGTH = 12
_SEPARATOR = "-retry-"
_SUFFIX = re.compile(rf"{_SEPARATOR}[0-9a-f]{{{_DIGEST_LENGTH}}}\Z")
_MAX_PREFIX_LENGTH = MAX_ID_LENGTH - len(_SEPARATOR) - _DIGEST_LENGTH


def derive_rerun_id(origin_id: str, origin_created: float) -> str:
    """Return the id of a run's rerun. It does not grow along a chain of reruns.

    The digest includes `origin_created`, because a new run may take the id of a pruned run whose rerun still exists.
    """
    digest = hashlib.sha256(f"{origin_id} {origin_created.hex()}".encode()).hexdigest()[:_DIGEST_LENGTH]
    return _SUFFIX.sub("", origin_id)[:_MAX_PREFIX_LENGTH] + _SEPARATOR + digest


def is_derived_rerun_id(run_id: str) -> bool:
    return _SUFFIX.search(run_id) is not None
