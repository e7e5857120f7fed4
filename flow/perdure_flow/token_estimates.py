"""Token counts estimated from byte counts, because tokenizers differ and most are not public.

There are two estimates. The typical one is for usage, cost and rate limits, where an error in either direction is
harmful. The conservative one is for a conversation's `window`, where an underestimate overflows the model's context.
"""

import math

TYPICAL_BYTES_PER_TOKEN = 4
TYPICAL_TOKENS_PER_FILE = 1000

CONSERVATIVE_BYTES_PER_TOKEN = 3
"""Overestimates the tokens of prose, and is about right for JSON and CJK text."""
CONSERVATIVE_TOKENS_PER_FILE = 1500


def estimate_tokens(byte_count: int, file_count: int = 0) -> int:
    """Return the typical token count of `byte_count` bytes of text and `file_count` attachments."""
    return math.ceil(byte_count / TYPICAL_BYTES_PER_TOKEN) + file_count * TYPICAL_TOKENS_PER_FILE


def estimate_tokens_conservatively(byte_count: int, file_count: int = 0) -> int:
    """Return a high estimate of the token count of `byte_count` bytes of text and `file_count` attachments."""
    return math.ceil(byte_count / CONSERVATIVE_BYTES_PER_TOKEN) + file_count * CONSERVATIVE_TOKENS_PER_FILE
