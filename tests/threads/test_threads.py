"""Threads and chat turns, through the Python client."""

import threading
import uuid

import pytest

import perdure
from perdure.threads.conversation_files import read_conversation
from support.effects import create_note_node, host_run_in_subprocess
from support.flows import wait_until
from support.model_server import ScriptedResponse

CHAT_FLOW_TEMPLATE = """
inputs: {message: {type: string}}
nodes:
  talk: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}", retries: 0%s}
  %s
outputs: {reply: "{{ talk.text }}"}
"""
CHAT_FLOW = CHAT_FLOW_TEMPLATE % ("", "")
STOCK_TOOL = f"tools: {{stock: {{run: {create_note_node('3 left')}}}}}\n"


@pytest.fixture
def thread(model):
    model.respond = lambda request: request.prompt.upper()
    return uuid.uuid4().hex


def get_contents(messages):
    return [message["content"] for message in messages]


def test_turn_receives_only_its_own_thread(client, write_flow, model, thread):
    flow = write_flow(CHAT_FLOW_TEMPLATE % (", system: Be brief", ""))
    client.run(flow, {"message": "one"}, thread=thread)
    client.run(flow, {"message": "other"}, thread=f"{thread}-2")
    client.run(flow, {"message": "none"})
    assert client.chat(flow, "two", thread=thread).outputs == {"reply": "TWO"}
    assert get_contents(model.requests[-1].messages) == ["Be brief", "one", "ONE", "two"]
    assert get_contents(client.thread(thread).messages) == ["one", "ONE", "two", "TWO"]


def test_history_save_writes_without_reading(client, write_flow, model, thread):
    client.chat(write_flow(CHAT_FLOW), "one", thread=thread)
    for mode in ("save", "none"):
        client.run(write_flow(CHAT_FLOW.replace("history: use", f"history: {mode}")), {"message": mode}, thread=thread)
        assert get_contents(model.requests[-1].messages) == [mode]
    assert get_contents(client.thread(thread).messages) == ["one", "ONE", "save", "SAVE"]


def test_failed_or_cancelled_turn_not_saved(client, write_flow, model, thread):
    check_node = "check: {type: shell, command: [test, '{{ talk.text }}', '!=', BAD]}"
    flow = write_flow(CHAT_FLOW_TEMPLATE % ("", check_node))
    model.script(
        ScriptedResponse(status=500),
        ScriptedResponse("half an answer", resume_event=threading.Event(), pause_after_fragments=1),
    )
    assert client.chat(flow, "refused", thread=thread).status == "failed"
    cancelled_run_id = client.start_chat(flow, "stopped", thread=thread)
    model.wait(lambda: len(model.requests) == 2)
    assert client.cancel(cancelled_run_id).status == "cancelled"
    assert client.chat(flow, "bad", thread=thread).nodes["talk"].status == "completed"
    assert client.thread(thread).turns == []
    client.chat(flow, "good", thread=thread)
    assert get_contents(model.requests[-1].messages) == ["good"]


def test_concurrent_turns_from_two_processes_run_in_order(client, write_flow, model, thread):
    flow = write_flow(CHAT_FLOW)
    resume_event = threading.Event()
    model.script(ScriptedResponse("A", resume_event=resume_event))
    run_ids = [client.start_chat(flow, message, thread=thread) for message in "ab"]
    with host_run_in_subprocess(f"{thread}-c", flow, inputs={"message": "c"}, thread=thread):
        run_ids += [client.start_chat(flow, message, thread=thread) for message in "de"]
        client.cancel(run_ids[2])
        with pytest.raises(perdure.Conflict, match="has not finished"):
            client.delete_thread(thread)
        resume_event.set()
        assert client.wait(run_ids[-1]).status == "completed"
    assert get_contents(client.thread(thread).messages) == list("aAbBcCeE")
    assert ([len(request.messages) for request in model.requests], model.peak) == ([1, 3, 5, 7], 1)


def test_turn_reports_and_waits_for_crashed_turn(client, write_flow, model, thread):
    flow = write_flow(CHAT_FLOW)
    model.script(ScriptedResponse("lost", resume_event=threading.Event()))
    with host_run_in_subprocess(thread, flow, inputs={"message": "a"}, thread=thread):
        wait_until(lambda: model.requests)
    second_run_id = client.start_chat(flow, "b", thread=thread)
    assert thread in next(event.text for event in client.events(second_run_id) if event.type == "progress")
    client.resume(thread)
    client.wait(second_run_id)
    assert get_contents(client.thread(thread).messages) == list("aAbB")


def test_shared_user_message_saved_once(client, write_flow, model, thread):
    flow = write_flow(
        CHAT_FLOW_TEMPLATE
        % ("", "also: {type: llm, model: lab, history: use, system: x, prompt: '{{ inputs.message }}'}")
    )
    model.respond = lambda request: (
        ScriptedResponse("second") if request.system else ScriptedResponse("first", delay_seconds=0.2)
    )
    client.chat(flow, "q", thread=thread)
    assert get_contents(client.thread(thread).messages) == ["q", "first", "second"]


def test_context_from_other_node_does_not_duplicate_thread(client, write_flow, model, thread):
    flow = write_flow(
        CHAT_FLOW_TEMPLATE
        % ("", "more: {type: llm, model: lab, history: use, context: '{{ talk.context }}', prompt: more}")
    )
    for message in "ab":
        client.chat(flow, message, thread=thread)
    expected_contents = ["a", "A", "more", "MORE", "b", "B", "more", "MORE"]
    assert (get_contents(model.requests[-1].messages), get_contents(client.thread(thread).messages)) == (
        expected_contents[:-1],
        expected_contents,
    )


def test_context_examples_not_saved(client, write_flow, thread):
    examples = ", context: [{role: user, content: x}, {role: assistant, content: y}]"
    client.chat(write_flow(CHAT_FLOW_TEMPLATE % (examples, "")), "a", thread=thread)
    assert get_contents(client.thread(thread).messages) == ["a", "A"]


def test_manual_tool_loop_saves_one_exchange(client, write_flow, model, thread):
    flow = write_flow("""
        inputs: {message: {type: string}}
        tools: {stock: {description: Stock}}
        nodes:
          turns:
            type: loop
            state: {rows: [{role: user, content: "{{ inputs.message }}"}]}
            until: not ask.tool_calls
            nodes:
              ask: {type: llm, model: lab, history: use, context: "{{ state.rows }}", tools: [stock], tool_mode: manual}
            outputs:
              rows: >-
                {{ ask.context + [{"role": "tool", "content": "3", "tool_call_id": ask.tool_calls[0].id}]
                   if ask.tool_calls else ask.context }}
        outputs: {reply: "{{ turns.state.rows[-1].content }}"}
    """)
    model.script(*[ScriptedResponse(tool_calls=[("stock", {})]), "three"] * 2)
    for message in "ab":
        assert client.chat(flow, message, thread=thread).outputs == {"reply": "three"}
    assert get_contents(client.thread(thread).messages) == ["a", "", "3", "three", "b", "", "3", "three"]


def test_unanswered_tool_call_not_saved(client, write_flow, model, thread):
    model.script(ScriptedResponse("Let me look", tool_calls=[("stock", {})]))
    client.chat(
        write_flow(STOCK_TOOL + CHAT_FLOW_TEMPLATE % (", tools: [stock], tool_mode: manual", "")), "a", thread=thread
    )
    assert client.thread(thread).messages == [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "Let me look"},
    ]


def test_exchange_inside_failed_node_not_saved(client, write_flow, thread):
    failing_node = """side:
    type: loop
    max: 1
    on_error: {output: {}}
    nodes:
      aside: {type: llm, model: lab, history: save, prompt: aside}
      fail: {type: shell, command: ['false'], after: aside}"""
    assert client.chat(write_flow(CHAT_FLOW_TEMPLATE % ("", failing_node)), "a", thread=thread).status == "completed"
    assert get_contents(client.thread(thread).messages) == ["a", "A"]


def test_window_limits_request_but_not_thread(client, write_flow, model, thread):
    flow = write_flow(STOCK_TOOL + CHAT_FLOW_TEMPLATE % (", tools: [stock], window: {messages: 4}", ""))
    model.script(ScriptedResponse(tool_calls=[("stock", {})]), "three")
    for message in "abc":
        client.chat(flow, message, thread=thread)
    assert [get_contents(request.messages) for request in model.requests[2:]] == [["b"], ["b", "B", "c"]]
    assert len(client.thread(thread).messages) == 8


def test_explicit_history_sent_without_creating_thread(client, write_flow, model):
    flow = write_flow(CHAT_FLOW)
    threads_before = client.threads(limit=1000)
    history = [{"role": "user", "content": "a" * 5000}, {"role": "assistant", "content": "b"}]
    run = client.chat(flow, "c", history=history, id=uuid.uuid4().hex)
    assert client.chat(flow, "c", history=history, id=run.id).outputs == run.outputs
    client.rerun(run.id, "talk")
    assert [get_contents(request.messages) for request in model.requests] == [["a" * 5000, "b", "c"]] * 2
    assert client.threads(limit=1000) == threads_before
    with pytest.raises(perdure.UsageError, match="message 1"):
        client.chat(flow, "c", history=[{"role": "robot", "content": "x"}])


def test_list_export_and_delete_threads(client, write_flow, model, thread, tmp_path):
    flow = write_flow(STOCK_TOOL + CHAT_FLOW_TEMPLATE % (", tools: [stock]", ""), f"{thread}.yaml")
    model.script(ScriptedResponse(tool_calls=[("stock", {"sku": "=A1"})]), "three")
    for name, message in ((thread, "How\nmany?"), (f"{thread}-2", "other"), (thread, "thanks")):
        client.chat(flow, message, thread=name)
    summaries = [(summary.id, summary.title, summary.turns, summary.flow) for summary in client.threads(flow=thread)]
    assert summaries == [(thread, "How many?", 2, thread), (f"{thread}-2", "other", 1, thread)]
    client.export_thread(thread, tmp_path / "out.csv")
    assert read_conversation(tmp_path / "out.csv") == client.thread(thread).messages
    client.delete_thread(thread)
    assert [summary.id for summary in client.threads(flow=thread)] == [f"{thread}-2"]
    for operation in (client.thread, client.delete_thread):
        for name in (thread, "nul\0", ""):
            with pytest.raises(perdure.NotFound):
                operation(name)
    client.chat(flow, "again", thread=thread)
    assert get_contents(model.requests[-1].messages) == ["again"]


def test_non_chat_flow_rejected_with_missing_requirements(client, write_flow):
    flow = write_flow("inputs: {a: {type: string}, b: {type: string}}\nnodes: {}\noutputs: {x: 1}")
    with pytest.raises(perdure.UsageError, match=r"history: use.*named `message`[^;]*$"):
        client.chat(flow, "hello")


def test_rerun_of_latest_turn_replaces_it(client, write_flow, model, thread):
    flow = write_flow(CHAT_FLOW)
    latest_turn = [client.chat(flow, message, thread=thread) for message in "ab"][-1]
    for message in "cd":
        assert client.rerun(latest_turn.id, inputs={"message": message}).thread == thread
        assert get_contents(model.requests[-1].messages) == ["a", "A", message]
    model.script(ScriptedResponse(status=500))
    failed_run = client.rerun(latest_turn.id, "talk")
    assert (failed_run.status, get_contents(client.thread(thread).messages)) == ("failed", list("aAdD"))
    client.rerun(failed_run.id)
    assert get_contents(client.thread(thread).messages) == list("aAbB")


def test_rerun_of_earlier_turn_forks_thread(client, write_flow, thread):
    flow = write_flow(CHAT_FLOW)
    middle_turn = [client.chat(flow, message, thread=thread) for message in "abc"][1]
    fork_id = client.rerun(middle_turn.id, inputs={"message": "x"}).thread
    client.chat(flow, "y", thread=fork_id)
    assert get_contents(client.thread(fork_id).messages) == list("aAxXyY")
    assert get_contents(client.thread(thread).messages) == list("aAbBcC")


def test_rerun_of_failed_turn_saves_reused_exchange(client, write_flow, model, thread, tmp_path):
    flow = write_flow(CHAT_FLOW_TEMPLATE % ("", "check: {type: shell, command: [test, -e, fixed], after: talk}"))
    failed_run = client.chat(flow, "a", thread=thread)
    (tmp_path / "fixed").touch()
    assert client.rerun(failed_run.id).status == "completed"
    assert (get_contents(client.thread(thread).messages), model.prompts) == (["a", "A"], ["a"])
