"""`HttpRequestRepository`: the POST requests that a client may retry, and what their first attempts started."""

import time

from sqlalchemy import Connection, bindparam, case, delete, select, update

from perdure_store.database import Database
from perdure_store.rows import StoredHttpRequest, get_row_columns
from perdure_store.schema import build_upsert, http_requests

_columns = http_requests.c
_HAS_ID = _columns.id == bindparam("request_id")
_IS_CURRENT_ATTEMPT = _HAS_ID & (_columns.retry_count == bindparam("count"))
_DELETE_EXPIRED = delete(http_requests).where(_columns.expires < bindparam("now"))
_DELETE_ATTEMPT = delete(http_requests).where(_IS_CURRENT_ATTEMPT)
_UPDATE_ATTEMPT = update(http_requests).where(_IS_CURRENT_ATTEMPT)
_SELECT_REQUESTS = select(*get_row_columns(StoredHttpRequest, http_requests))
_SELECT_BY_ID = _SELECT_REQUESTS.where(_HAS_ID)
# Identical requests can overlap, so a retry prefers one that got no response. After a response that was sent but
# lost, the next attempt has the next number; a gap means another request, which could not connect at first.
_SELECT_RETRIED = (
    _SELECT_REQUESTS.where(
        _columns.fingerprint == bindparam("digest"),
        _columns.retry_count < bindparam("count"),
        (_columns.status != "responded") | (_columns.retry_count + 1 == bindparam("count")),
        _columns.status != "keyed",
    )
    .order_by(case({"interrupted": 0, "open": 1}, value=_columns.status, else_=2), _columns.expires.desc())
    .limit(1)
    .with_for_update()
)


class HttpRequestRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def begin_attempt(
        self, request_id: str, *, fingerprint: str, target: str, retry_count: int, has_key: bool, ttl_seconds: float
    ) -> tuple[StoredHttpRequest, bool]:
        """Find the request that this attempt retries, or insert a new one. Return it, and whether it is a retry.

        A request that `has_key` (an Idempotency-Key) is matched by `request_id`, and any other by `fingerprint` and
        `retry_count`. The same transaction deletes the expired requests.
        """
        now = time.time()
        attempt = {"retry_count": retry_count, "status": "keyed" if has_key else "open", "expires": now + ttl_seconds}
        new_row = {"id": request_id, "fingerprint": fingerprint, "target": target, **attempt}

        def find_or_insert(connection: Connection) -> tuple[StoredHttpRequest, bool]:
            if not has_key and retry_count:
                retried_row = connection.execute(_SELECT_RETRIED, {"digest": fingerprint, "count": retry_count}).first()
                if retried_row is not None:
                    connection.execute(update(http_requests).where(_columns.id == retried_row.id).values(attempt))
                    return StoredHttpRequest(*retried_row), True
            connection.execute(build_upsert(http_requests), new_row)
            request = StoredHttpRequest(*connection.execute(_SELECT_BY_ID, {"request_id": request_id}).one())
            # The row count would be wrong when the transaction is repeated after a lost commit.
            return request, request.expires != attempt["expires"]

        return await self._database.transact(find_or_insert, [(_DELETE_EXPIRED, {"now": now})])

    async def end_attempt(self, request_id: str, retry_count: int, *, has_response: bool, ttl_seconds: float) -> None:
        """Record how an attempt ended, and a new expiry, unless a later attempt has taken over the request."""
        parameters = {
            "request_id": request_id,
            "count": retry_count,
            "status": "responded" if has_response else "interrupted",
            "expires": time.time() + ttl_seconds,
        }
        await self._database.write([(_UPDATE_ATTEMPT, parameters)], durable=False)

    async def delete_attempt(self, request_id: str, retry_count: int) -> None:
        """Delete the request, unless a later attempt has taken it over."""
        await self._database.write([(_DELETE_ATTEMPT, {"request_id": request_id, "count": retry_count})], durable=False)
