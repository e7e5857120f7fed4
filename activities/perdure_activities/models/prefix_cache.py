"""A cache of the turns that were built from recently sent long conversations.

The next request of an agent or a thread is its previous request plus a few messages, so only those need converting.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from threading import Lock

from cachetools import TTLCache

from perdure_flow.conversation.messages import Message
lazy from perdure_activities.models.conversation import PromptTurn

MIN_PREFIX_MESSAGES = 32
_MESSAGE_OVERHEAD_BYTES = 1000
_MAX_CACHE_BYTES = 24_000_000
_TTL_SECONDS = 600


@dataclass(frozen=True)
class CachedPrefix:
    """The result of converting `messages`. It is shared between requests, so it must not be modified."""

    messages: Sequence[Message] = ()
    system_prompts: Sequence[str] = ()
    turns: Sequence[PromptTurn] = ()
    call_ids: set[str] = field(default_factory=set)
    size_bytes: int = 0


_cache: TTLCache[Hashable, CachedPrefix] = TTLCache(
    _MAX_CACHE_BYTES, _TTL_SECONDS, getsizeof=lambda prefix: prefix.size_bytes
)
_lock = Lock()  # Each blocking client has its own thread.


def find_prefix(namespace: Hashable, messages: Sequence[Message]) -> CachedPrefix:
    """Return a prefix of `messages` that is cached under `namespace`, or an empty prefix."""
    if len(messages) < MIN_PREFIX_MESSAGES:
        return CachedPrefix()
    with _lock:
        prefix = _cache.get(_get_cache_key(namespace, messages))
    if prefix is None or len(prefix.messages) > len(messages):
        return CachedPrefix()
    is_match = all(map(_is_same_message, prefix.messages, messages, strict=False))
    return prefix if is_match else CachedPrefix()


def store_prefix(
    namespace: Hashable,
    previous_prefix: CachedPrefix,
    messages: Sequence[Message],
    system_prompts: list[str],
    turns: list[PromptTurn],
    call_ids: set[str],
) -> None:
    """Cache the result of converting `messages`, which start with `previous_prefix`, unless they contain media."""
    if len(messages) < MIN_PREFIX_MESSAGES:
        return
    new_messages = messages[len(previous_prefix.messages) :]
    # Files are too large to cache, and the content of a URL may change.
    if not all(isinstance(message["content"], str) for message in new_messages):
        return
    new_bytes = sum(_MESSAGE_OVERHEAD_BYTES + len(str(message)) for message in new_messages)
    size_bytes = previous_prefix.size_bytes + new_bytes
    if size_bytes <= _MAX_CACHE_BYTES:
        prefix = CachedPrefix(tuple(messages), tuple(system_prompts), tuple(turns), call_ids, size_bytes)
        with _lock:
            _cache[_get_cache_key(namespace, messages)] = prefix


def _get_cache_key(namespace: Hashable, messages: Sequence[Message]) -> Hashable:
    return namespace, hash(tuple(str(message["content"]) for message in messages[:MIN_PREFIX_MESSAGES]))


def _is_same_message(first: Message, second: Message) -> bool:
    if first is second:
        return True
    # `==` treats 1 and True as equal, which matters if the message has more than a role and a content.
    return first == second and (len(first) == 2 or str(first) == str(second))
