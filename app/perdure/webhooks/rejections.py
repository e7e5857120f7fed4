"""`RejectionLog`: records rejected requests in a bounded number of rows, since anyone can send them."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import replace

from cachetools import TTLCache

from perdure.triggers.keys import TriggerKey
from perdure.webhooks.metrics import count_outcome
from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import SetupError
from perdure_store.repositories.deliveries import DeliveryRepository, StoredDelivery

_PERIOD_SECONDS = 3600
_FLUSH_INTERVAL_SECONDS = 1
_MAX_LOGGED_IDS = 10_000
_logger = logging.getLogger("perdure")


class RejectionLog:
    """Keeps one delivery for each trigger, reason and hour. It has a count, and nothing from the requests."""

    def __init__(self, repository: DeliveryRepository) -> None:
        self._repository = repository
        self._unsaved: dict[str, StoredDelivery] = {}
        self._logged_ids: TTLCache[str, bool] = TTLCache(_MAX_LOGGED_IDS, _PERIOD_SECONDS)
        self._flush_task: asyncio.Task[None] | None = None

    def record(self, key: TriggerKey, reason: str) -> None:
        count_outcome(key, "rejected")
        now = time.time()
        digest = hashlib.sha256(f"{key}\n{reason}".encode()).hexdigest()
        rejection_id = f"{time.strftime('%y%m%d-%H0000', time.gmtime(now))}-{digest[:10]}"
        if earlier := self._unsaved.get(rejection_id):
            rejection = replace(earlier, duplicate_count=earlier.duplicate_count + 1, last_received=now)
        else:
            rejection = StoredDelivery(rejection_id, key.scope, key.flow, key.name, "rejected", now, now, reason=reason)
        self._unsaved[rejection_id] = rejection
        if rejection_id not in self._logged_ids:
            self._logged_ids[rejection_id] = True
            _logger.warning("rejected a request for the webhook %s/%s: %s", key.flow, key.name, reason)
        if self._flush_task is None or self._flush_task.done():
            self._flush_task = start_background_task(self._flush_while_unsaved(), "writer of webhook rejections")

    async def _flush_while_unsaved(self) -> None:
        while self._unsaved:
            rejections = self._unsaved.values()
            self._unsaved = {}
            with suppress(SetupError):  # The store logs its own outage.
                await asyncio.gather(*map(self._repository.add_rejections, rejections))
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
