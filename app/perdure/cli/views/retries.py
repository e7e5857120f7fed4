"""`RetryTracker`, which condenses the retries of many steps, such as a map's items in an outage."""

import re
from typing import NamedTuple

lazy from perdure.records import Event

_PATH_INDEX = re.compile(r"\[[\d:]+\]")


class Retry(NamedTuple):
    error_type: str
    start_time: float
    """The time at which the next attempt starts."""
    is_reported: bool


class _GroupKey(NamedTuple):
    path_without_indexes: str
    error_type: str


class RetryTracker:
    """Groups retries by node and error type, and reports one at a time, so the output does not grow with a map."""

    def __init__(self) -> None:
        self.retries: dict[str, Retry] = {}
        """The latest retry of each step that has not finished, by path."""
        self._reported_paths: dict[_GroupKey, str] = {}

    def add_retry(self, node_path: str, event: Event, *, is_live: bool) -> Retry:
        """Record a `retry` event. A live one is reported unless another step of its group is in a reported delay."""
        key = _GroupKey(_PATH_INDEX.sub("", node_path), event.data["type"])
        reported_path = self._reported_paths.get(key, node_path)
        reported_retry = self.retries.get(reported_path)
        has_delay_ended = reported_retry is None or reported_retry.start_time <= event.time
        is_reported = is_live and (reported_path == node_path or has_delay_ended)
        if is_reported:
            self._reported_paths[key] = node_path
        self.retries[node_path] = Retry(key.error_type, event.time + event.data["seconds"], is_reported)
        return self.retries[node_path]

    def remove_retry(self, node_path: str) -> None:
        self.retries.pop(node_path, None)
