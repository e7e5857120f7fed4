"""The mutable state of a model response while it is being received."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perdure_activities.models.json_parsing import parse_model_json
from perdure_activities.models.think_tags import ThinkTagParser
from perdure_activities.models.types import DeltaCallback
from perdure_activities.models.usage import RequestUsage
from perdure_flow.surrogates import replace_surrogates
from perdure_flow.token_estimates import estimate_tokens

_CLOSING_TAG_LINE = re.compile(r"^</think>\n", re.M)


@dataclass(eq=False)
class ToolCallDraft:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    """Fragments of JSON text."""

    def has_complete_arguments(self) -> bool:
        try:
            parse_model_json("".join(self.arguments))
        except ValueError:
            return False
        return True


class ResponseDraft:
    """A partial response. A protocol appends to its lists, and `flush` passes the new fragments to `on_delta`."""

    def __init__(self, on_delta: DeltaCallback | None) -> None:
        self.text: list[str] = []
        self.thought: list[str] = []
        self.calls: list[ToolCallDraft] = []
        self.files: list[tuple[str, bytes]] = []
        """The media type and content of each generated file."""
        self.finish: str | None = None
        """The finish reason: `stop`, `length`, or another value that the provider sent."""
        self.refusal: str | None = None
        self.tokens: dict[str, int] = {}
        """Token counts, by their names in genai-prices. `input_tokens` and `output_tokens` include the others."""
        self.cost: float | None = None
        self.price_context: dict[str, str] = {}
        self.earlier_usage: list[RequestUsage] = []
        """The usage of the requests that the current one continues."""
        self.is_billable = False
        """The current request was sent, and the provider has not rejected it."""
        self.estimate_prompt_tokens: Callable[[], int] = lambda: 0
        self.received_at = 0.0
        """The monotonic time at which data last arrived."""
        self.native: Any = None
        """Provider-specific data, such as signed reasoning, that later requests receive as `PromptTurn.native`."""
        self.ended = False
        """The stream's terminal marker has been received."""
        self.tags = ThinkTagParser()
        self._on_delta = on_delta
        self._earlier_output_bytes = 0
        self._tool_call_text: list[str] = []
        self._emitted: dict[str, list[str]] = {"thought": [], "text": [], "tool_call": []}

    @property
    def started(self) -> bool:
        """Whether any output has been received."""
        outputs = (self.text, self.calls, self.files, self.refusal, *self._emitted.values())
        return any(outputs) or self.tags.state != "start"

    def count(self, **tokens: int | None) -> None:
        """Replace `self.tokens` with the counts in `tokens` that are neither None nor zero."""
        self.tokens = {name: max(0, int(token_count)) for name, token_count in tokens.items() if token_count}

    def set_price_context(self, **context: object) -> None:
        self.price_context |= {name: value.lower() for name, value in context.items() if isinstance(value, str)}

    def mark_sent(self) -> None:
        self.is_billable = True

    def count_output_bytes(self) -> int:
        """Count the bytes of text, reasoning and tool calls that the current request has produced."""
        groups = (self.text, self.thought, self._tool_call_text, *self._emitted.values())
        # An event that violates its protocol can leave a fragment that is not a string.
        text = "".join(fragment for group in groups for fragment in group if isinstance(fragment, str))
        return len(text.encode(errors="replace")) - self._earlier_output_bytes

    def estimate_missing_usage(self) -> None:
        """Fill in the token counts that the provider has not reported. Most protocols report them only at the end."""
        if not self.is_billable or (self.finish and self.tokens):
            return
        prompt_tokens = self.estimate_prompt_tokens() + estimate_tokens(self._earlier_output_bytes)
        self.tokens.setdefault("input_tokens", prompt_tokens)
        output_tokens = estimate_tokens(self.count_output_bytes())
        self.tokens["output_tokens"] = max(self.tokens.get("output_tokens", 0), output_tokens)

    def get_request_usage(self) -> RequestUsage:
        return RequestUsage(self.tokens, self.cost, dict(self.price_context))

    def start_continuation(self) -> None:
        """Keep the output so far, and reset the state that belongs to one request."""
        self.earlier_usage.append(self.get_request_usage())
        self._earlier_output_bytes += self.count_output_bytes()
        self.tokens = {}
        self.cost = None
        self.finish = None
        self.ended = False
        self.is_billable = False

    def open_call(self, id: str, name: str) -> ToolCallDraft:
        """Add a tool call without arguments, and return it."""
        self._tool_call_text.append(f"\n{name} " if self.calls else f"{name} ")
        call = ToolCallDraft(id, name)
        self.calls.append(call)
        return call

    def add_arguments(self, call: ToolCallDraft, fragment: str) -> None:
        call.arguments.append(fragment)
        self._tool_call_text.append(fragment)

    def flush(self, *, is_final: bool = False) -> None:
        """Emit the reasoning, text and tool call text that have been added since the previous flush."""
        if self.thought:
            self._emit("thought", _drain_fragments(self.thought, is_final))
        if self.text:
            thought, text = self.tags.feed(_drain_fragments(self.text, is_final))
            self._emit("thought", thought)
            self._emit("text", text)
        if self._tool_call_text:
            self._emit("tool_call", _drain_fragments(self._tool_call_text, is_final))

    def close(self) -> tuple[str, str]:
        """Emit the remaining output, and return the complete reasoning and text."""
        self.flush(is_final=True)
        remaining_thought, remaining_text = self.tags.flush()
        self._emit("thought", remaining_thought)
        self._emit("text", remaining_text)
        thought = "".join(self._emitted["thought"])
        text = "".join(self._emitted["text"])
        if self.tags.state == "inside_tags" and self.finish != "length" and not self.calls:
            # A tag that is never closed is part of the text.
            return "", self.tags.opening_tag + thought
        # Some chat templates put the opening tag in the prompt, so the response contains only the closing tag.
        has_only_closing_tag = not thought and "</think>" in text and "<think>" not in text
        if has_only_closing_tag and (match := _CLOSING_TAG_LINE.search(text)):
            return text[: match.start()], text[match.end() :].lstrip()
        return thought, text

    def _emit(self, kind: str, text: str) -> None:
        if text:
            self._emitted[kind].append(text)
            if self._on_delta:
                self._on_delta(kind, text)


def _drain_fragments(fragments: list[str], is_final: bool) -> str:
    """Remove `fragments` from their list, and return them as one string without lone surrogates."""
    text = "".join(fragments)
    fragments.clear()
    if text.isascii():
        return text
    # The second half of a surrogate pair may be in the next event.
    if not is_final and "\ud800" <= text[-1] <= "\udbff":
        fragments.append(text[-1])
        text = text[:-1]
    return replace_surrogates(text)
