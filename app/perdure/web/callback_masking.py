"""Masks the tokens of callback URLs for a caller who may not signal, and so must not be able to send an event."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from starlette.types import Message, Send

from perdure.records import Event
from perdure.web.access import Caller
from perdure_flow.callback_tokens import format_token, generate_token_part, mask_tokens
from perdure_store.repositories.events import STREAMED_EVENT_TYPES

_TOKEN_PREFIX = format_token("", "")
_TOKEN_LENGTH = len(format_token(generate_token_part(), generate_token_part()))
_PARTIAL_TOKEN = re.compile(f"(?<={_TOKEN_PREFIX})[0-9a-f]{{1,{_TOKEN_LENGTH - len(_TOKEN_PREFIX)}}}")
_CHUNK_BYTES = 1 << 20


def needs_masking(caller: Caller) -> bool:
    return not caller.permissions.has_role("operator")


def mask_response(send: Send) -> Send:
    """Wrap `send`, so that it masks each token that is within one chunk of the body."""

    async def send_masked(message: Message) -> None:
        if message["type"] == "http.response.body":
            message["body"] = mask_tokens(message.get("body", b""))
        await send(message)

    return send_masked


async def mask_events(events: AsyncGenerator[Event], after: int) -> AsyncGenerator[Event]:
    """Yield the events with an id above `after`, and mask the tokens that a model streams over several events.

    `events` must start at the run's first event, because `after` may be in the middle of a token.
    """
    tails: dict[tuple[str | None, str], str] = {}
    async with aclosing(events):
        async for event in events:
            if event.type in STREAMED_EVENT_TYPES:
                tail = tails.get((event.node, event.type), "")
                text = tail + event.text
                tails[event.node, event.type] = text[-_TOKEN_LENGTH:]
                event.text = _PARTIAL_TOKEN.sub(lambda match: "*" * len(match[0]), text)[len(tail) :]
            elif event.type == "node_finished":
                for event_type in STREAMED_EVENT_TYPES:
                    tails.pop((event.node, event_type), None)
            if event.id > after:
                yield event


def write_masked_table(path: Path) -> Path:
    """Write a masked copy of the table at `path` to the same directory, and return its path. This function blocks."""
    masked_path = path.with_stem(f"{path.stem}-masked")
    if path.suffix != ".xlsx":
        with path.open("rb") as source, masked_path.open("wb") as target:
            target.writelines(_read_masked_chunks(source))
        return masked_path
    with ZipFile(path) as workbook, ZipFile(masked_path, "w", ZIP_DEFLATED) as masked_workbook:
        for member in workbook.infolist():
            with workbook.open(member) as member_source, masked_workbook.open(member, "w") as member_target:
                member_target.writelines(_read_masked_chunks(member_source))
    return masked_path


def _read_masked_chunks(file: IO[bytes]) -> Iterator[bytes]:
    tail = b""
    while chunk := file.read(_CHUNK_BYTES):
        content = mask_tokens(tail + chunk)
        tail = content[-_TOKEN_LENGTH:]
        yield content[:-_TOKEN_LENGTH]
    yield tail
