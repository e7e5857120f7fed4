"""The `window` of an `llm` node."""

from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_flow.conversation.window import Window, estimate_message_tokens


def build_conversation(turns):
    """Return a conversation. Each turn is a list with the number of tool calls in each model response."""
    ids = count()
    conversation_messages = [{"role": "system", "content": "rules"}]
    for call_counts in turns:
        conversation_messages.append({"role": "user", "content": f"question {next(ids)}"})
        for call_count in call_counts:
            calls = [{"tool_call_id": str(next(ids)), "tool_name": "t"} for _ in range(call_count)]
            conversation_messages.append({"role": "assistant", "content": f"text {next(ids)}"})
            conversation_messages += [{"role": "assistant", "content": "", "arguments": {}, **call} for call in calls]
            conversation_messages += [{"role": "tool", "content": "result", **call} for call in calls]
    return conversation_messages


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.lists(st.integers(1, 3), max_size=4), min_size=1, max_size=5),
    st.builds(Window, messages=st.integers(1, 40)) | st.builds(Window, tokens=st.integers(1, 300)),
)
def test_window_respects_limit_and_keeps_tool_calls_with_results(turns, window):
    conversation_messages = build_conversation(turns)
    system, *windowed = window.apply(conversation_messages)
    call_ids = {
        role: [message["tool_call_id"] for message in windowed if message["role"] == role and "tool_name" in message]
        for role in ("assistant", "tool")
    }
    assert call_ids["assistant"] == call_ids["tool"]
    assert (system, windowed[0]["role"], windowed[-1]) == (conversation_messages[0], "user", conversation_messages[-1])
    assert next(message for message in reversed(conversation_messages) if message["role"] == "user") in windowed
    assert windowed[1:] == conversation_messages[len(conversation_messages) - len(windowed) + 1 :]
    min_message_count = 1 + (1 + 2 * turns[-1][-1] if turns[-1] else 0)
    size = len(windowed) if window.messages else sum(map(estimate_message_tokens, windowed))
    assert size <= (window.messages or window.tokens) or len(windowed) == min_message_count


def test_window_keeps_all_messages_that_fit():
    conversation_messages = build_conversation([[1], [1], []])
    assert [len(Window(messages=limit).apply(conversation_messages)) - 1 for limit in (1, 4, 5, 8, 9, 99)] == [
        1,
        1,
        5,
        5,
        9,
        9,
    ]
    conversation_messages = build_conversation([[1, 1, 1]])
    assert [len(Window(messages=limit).apply(conversation_messages)) - 1 for limit in (1, 6, 7, 10)] == [4, 4, 7, 10]
