"""Storing a conversation history that the caller supplies for one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure_flow.conversation.messages import normalize_messages
from perdure_store.database import Write
from perdure_store.repositories.threads import PRIVATE_THREAD_PREFIX
from perdure_store.store import Store


def build_private_history(store: Store, run_id: str, messages: Sequence[Mapping[str, Any]]) -> tuple[str, list[Write]]:
    """Return the id of an unlisted thread for `run_id`, and the writes that store `messages` as its first turn.

    Raise StepError if a message is invalid.
    """
    thread_id = PRIVATE_THREAD_PREFIX + run_id
    packer = store.blobs.create_packer()
    exchange = packer.pack({"rank": 0, "messages": normalize_messages(list(messages))})
    exchange_write = store.threads.build_exchange_write(thread_id, run_id="", path="", exchange=exchange, position=1)
    return thread_id, [*packer.build_writes(), exchange_write]
