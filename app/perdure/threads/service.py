"""`ThreadService`: the client's operations that list, read, export and delete threads."""

import asyncio
import os
from copy import deepcopy

from perdure.access.actors import record_action
from perdure.executions.ids import is_printable_ascii
from perdure.threads.records import ThreadRecord, ThreadSummary
from perdure_flow.conversation.messages import Message, get_message_text
from perdure_flow.errors import Conflict, NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.store import Store
lazy from perdure.threads.conversation_files import write_conversation

_MAX_TITLE_LENGTH = 80
_MAX_TITLE_SOURCE_LENGTH = 4 * _MAX_TITLE_LENGTH
"""The number of characters of a message that are read for a title, before whitespace is collapsed."""


class ThreadService:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def list_threads(self, *, flow: str | None = None, limit: int = 50, offset: int = 0) -> list[ThreadSummary]:
        """Return thread summaries, most recently used first. With `flow`, return only threads that it has run on."""
        threads = await self._store.threads.list_summaries(flow=flow, limit=limit, offset=offset)
        return [
            ThreadSummary.model_validate(
                {
                    "id": thread.id,
                    "title": _build_title(thread.first_turn_messages),
                    "flow": thread.flow,
                    "turns": thread.turn_count,
                    "created": thread.created,
                    "updated": thread.updated,
                }
            )
            for thread in threads
        ]

    async def get_thread(self, id: str) -> ThreadRecord:
        """Return a thread with its completed turns, oldest first."""
        thread = await self._store.threads.get(id) if _can_be_thread_id(id) else None
        if thread is None:
            raise _create_not_found_error(id)
        turns = [
            {"run": turn.last_exchange.run, "time": turn.last_exchange.saved, "messages": deepcopy(turn.messages)}
            for turn in await self._store.threads.load_turns(thread.committed_exchanges)
        ]
        return ThreadRecord.model_validate({"id": id, "turns": turns})

    async def export_thread(self, id: str, path: str | os.PathLike[str]) -> None:
        """Write a thread's messages to a .csv, .tsv, .jsonl or .xlsx file, which `read_conversation` can read."""
        thread = await self.get_thread(id)
        await asyncio.to_thread(write_conversation, path, thread.messages)

    async def delete_thread(self, id: str) -> None:
        """Delete a thread's turns. The records of its runs remain until they are pruned.

        Raise Conflict if the thread has an unfinished run.
        """
        if not _can_be_thread_id(id):
            raise _create_not_found_error(id)
        deletion = await self._store.threads.delete(id)
        if deletion.unfinished_run_ids:
            run_id = deletion.unfinished_run_ids[0]
            raise Conflict(f"run {run_id} on thread {id} has not finished; resume or cancel it first")
        if not deletion.is_deleted:
            raise _create_not_found_error(id)
        latest_runs = await self._store.runs.list_summaries(
            flow=None, status=None, thread=id, batch=None, limit=1, before=None, snapshot_filter=None
        )
        await record_action(self._store, "delete_thread", next(iter(latest_runs), None), id)


def _can_be_thread_id(value: str) -> bool:
    return bool(value) and is_printable_ascii(value)


def _create_not_found_error(thread_id: str) -> NotFound:
    return NotFound(f"there is no thread {truncate_for_message(thread_id, MAX_IDENTIFIER_LENGTH)!r}")


def _build_title(messages: list[Message]) -> str:
    text = next((get_message_text(message) for message in messages if message["role"] == "user"), "")
    return " ".join(text[:_MAX_TITLE_SOURCE_LENGTH].split())[:_MAX_TITLE_LENGTH]
