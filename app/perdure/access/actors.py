"""The actor of the current operation, and the functions with which a service records an action in that name."""

import os
import pwd
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from perdure_flow.errors import UsageError
from perdure_flow.surrogates import replace_surrogates
lazy from perdure_store.database import Write
lazy from perdure_store.repositories.actions import ActionSubject
lazy from perdure_store.store import Store

_current_actor: ContextVar[str] = ContextVar("actor")


def get_actor() -> str:
    """Return the actor that `use_actor` has set, such as `token:ci`, or else `user:` and this process's OS user."""
    return _current_actor.get(None) or f"user:{_get_user_name()}"


@contextmanager
def use_actor(actor: str) -> Generator[None]:
    """Attribute to `actor` the actions of this block, and of the tasks that it starts."""
    with _current_actor.set(actor):
        yield


def build_action_write(
    store: Store,
    kind: str,
    subject: ActionSubject,
    target: str | None = None,
    *,
    key: str | None = None,
    **details: Any,
) -> Write:
    """Return the write that records an action of the current actor. Commit it with the change that it describes.

    `subject` is a stored run or batch, the name of a flow, or None. `target` names the affected part of it, such as a
    node or a schedule. An actor's repeated actions with one `key` are recorded once. Null `details` are omitted.
    """
    return store.actions.build_insert_write(get_actor(), kind, subject, target, key=key, details=details)


async def record_action(
    store: Store,
    kind: str,
    subject: ActionSubject,
    target: str | None = None,
    *,
    key: str | None = None,
    **details: Any,
) -> None:
    """Commit the write of `build_action_write` by itself, for a change that has already been made."""
    await store.database.write([build_action_write(store, kind, subject, target, key=key, **details)])


@asynccontextmanager
async def record_attempt(
    store: Store,
    kind: str,
    subject: ActionSubject,
    target: str | None = None,
    *,
    key: str | None = None,
    **details: Any,
) -> AsyncGenerator[None]:
    """Record an action before the block performs it, so that no crash leaves a change without its actor.

    The action is confirmed if the block succeeds, and deleted if it raises UsageError, which means that it changed
    nothing. After any other error or a crash, the outcome is unknown, and the action stays unconfirmed.
    """
    write = store.actions.build_insert_write(
        get_actor(), kind, subject, target, key=key, details=details, confirmed=False
    )
    await store.database.write([write])
    try:
        yield
    except UsageError:
        await store.database.write([store.actions.build_retraction_write(write)])
        raise
    await store.database.write([store.actions.build_confirmation_write(write)])


def _get_user_name() -> str:
    """Return the name of the process's account. Unlike `getpass.getuser`, this ignores $USER, which anyone can set."""
    try:
        return replace_surrogates(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:  # A container's uid may have no entry.
        return str(os.getuid())
