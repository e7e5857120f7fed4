"""Detecting consecutive rows of a batch that fail with the same error, in any step."""

import time

from cachetools import LRUCache

from perdure_activities.runtime import outage_detector
from perdure_flow.contracts.payloads import Failure
from perdure_store.store import Store

# A person's decision, and errors that `OutageDetector` distinguishes with a probe.
_IGNORED_ERROR_TYPES = ("rejected", "cancelled", *outage_detector.CONTENT_ERROR_TYPES)
_MAX_TRACKED_ROWS = 4096
_MAX_EARLIER_ROWS = 200


class RowStreakDetector:
    """Tracks one batch's failed rows on one worker. It uses row numbers, since completed rows are recorded late."""

    def __init__(self, batch_id: str) -> None:
        self._batch_id = batch_id
        self._created_at = time.time()
        self._signatures: LRUCache[int, str] = LRUCache(_MAX_TRACKED_ROWS)
        self._reported_signatures: set[str] = set()
        self._unreported_failure: Failure | None = None
        self._unreported_retry_count = 0

    def record_failure(self, row_number: int, retry_count: int, failure: Failure) -> None:
        signature = f"{retry_count} {outage_detector.get_error_signature(failure.type, failure.message)}"
        if failure.type in _IGNORED_ERROR_TYPES or signature in self._reported_signatures:
            return
        self._signatures[row_number] = signature
        preceding_count = self._count_matches(row_number - 1, -1, signature)
        streak_length = preceding_count + self._count_matches(row_number, 1, signature)
        if streak_length >= outage_detector.MAX_IDENTICAL_FAILURES:
            self._reported_signatures.add(signature)
            self._unreported_failure = failure
            self._unreported_retry_count = retry_count

    def pop_streak(self, retry_count: int) -> Failure | None:
        """Return the last failure of a new streak once, unless `retry_count` shows that its rows are being retried."""
        failure = self._unreported_failure
        self._unreported_failure = None
        return failure if retry_count <= self._unreported_retry_count else None

    async def has_failed_earlier(self, store: Store, failure: Failure) -> bool:
        """Return whether a row had this error before this worker took the batch, and has not been retried since."""
        errors_by_run = await store.batch_rows.list_run_errors(
            self._batch_id, finished_before=self._created_at, limit=_MAX_EARLIER_ROWS
        )
        signatures = {
            outage_detector.get_error_signature(error["type"], error["message"])
            for run_id, error in errors_by_run.items()
            if error and get_row_number(run_id) is not None
        }
        return outage_detector.get_error_signature(failure.type, failure.message) in signatures

    def _count_matches(self, first_row_number: int, direction: int, signature: str) -> int:
        """Count the consecutive rows with `signature`, from `first_row_number` upwards (1) or downwards (-1)."""
        match_count = 0
        while self._signatures.get(first_row_number + direction * match_count) == signature:
            match_count += 1
        return match_count


def get_row_number(run_id: str) -> int | None:
    """Return the row number in `run_id`, or None for a superseded run of a row, whose id ends in `~1`."""
    suffix = run_id.rpartition(":")[2]
    return int(suffix) if suffix.isdigit() else None
