import threading

import pytest

from support.flows import wait_until
from support.model_server import ScriptedResponse


def format_log_node(text):
    """Return a node that appends `text` to the file `log`."""
    return f'{{type: shell, script: "cat >> log; echo >> log", stdin: "{text}"}}'


def format_undoable_node(name):
    return f'{{type: set, value: "{name}", undo: {format_log_node(f"undo {name}")}}}'


@pytest.fixture
def read_log(tmp_path):
    path = tmp_path / "log"
    return lambda: path.read_text().splitlines() if path.exists() else []


def test_retries_counted_and_cause_reported(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=503)
    record = client.run(write_flow("nodes: {a: {type: llm, model: lab, prompt: x, retries: 2, retry_interval: 0.01}}"))
    assert (record.status, record.error.type, record.error.node, record.error.attempts) == (
        "failed",
        "unavailable",
        "a",
        3,
    )
    assert "503" in record.error.message
    assert (record.nodes["a"].attempts, len(model.requests)) == (3, 3)


def test_retry_delay_uses_backoff_or_longer_retry_after(client, write_flow, model):
    model.script(
        ScriptedResponse(status=500),
        ScriptedResponse(status=500),
        ScriptedResponse(status=429, headers={"retry-after": "0.5"}),
        "fine",
    )
    record = client.run(
        write_flow("nodes: {a: {type: llm, model: lab, prompt: x, retries: 3, retry_interval: 0.05, retry_backoff: 2}}")
    )
    assert [event.data["seconds"] for event in client.events(record.id) if event.type == "retry"] == [0.05, 0.1, 0.5]
    assert (record.status, record.nodes["a"].attempts) == ("completed", 4)


def test_timeout_closes_request_and_counts_as_attempt(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse("late", resume_event=threading.Event())
    record = client.run(
        write_flow("nodes: {a: {type: llm, model: lab, prompt: x, timeout: 1, retries: 1, retry_interval: 0}}")
    )
    assert (record.error.type, record.error.attempts) == ("timeout", 2)
    model.wait(lambda: model.active == 0)


@pytest.mark.parametrize(("policy", "expected_attempts"), [("", 1), (", retries: 2", 3), (", idempotent: true", 4)])
def test_side_effect_retried_only_when_flow_allows(client, write_flow, read_log, policy, expected_attempts):
    script = "echo $PERDURE_IDEMPOTENCY_KEY >> log; false"
    flow = write_flow(f"nodes: {{a: {{type: shell, script: '{script}', retry_interval: 0{policy}}}}}")
    assert client.run(flow).error.attempts == len(read_log()) == expected_attempts
    assert len(set(read_log())) == 1


def test_on_error_output_continues_with_fallback_outputs(client, write_flow):
    record = client.run(
        write_flow("""
        nodes:
          a: {type: shell, command: ["false"], on_error: {output: {text: "sorry, {{ a.error.type }}"}}}
          b: {type: set, value: ["{{ a.text }}", "{{ a.exit_code }}", "{{ a.error.attempts }}"]}
        outputs: {b: "{{ b.value }}", error: "{{ b.error }}"}
    """)
    )
    assert (record.status, record.outputs) == ("completed", {"b": ["sorry, command", None, 1], "error": None})


def test_exception_flow_runs_once_for_all_senders(client, write_flow, read_log):
    record = client.run(
        write_flow(f"""
        nodes:
          a: {{type: shell, command: ["false"], on_error: {{run: rescue}}}}
          b: {{type: set, value: "{{{{ 1 / 0 }}}}", on_error: {{run: rescue}}}}
          c: {{type: set, value: 1, on_error: {{run: rescue}}}}
          rescue: {format_log_node("{{ a.error.type }} {{ b.error.type }} {{ c.error.type or 'fine' }}")}
          follower: {{type: set, value: "{{{{ a.text }}}}"}}
    """)
    )
    assert (record.status, record.nodes["follower"].status, read_log()) == (
        "completed",
        "skipped",
        ["command template fine"],
    )


def test_interrupt_cancels_nodes_and_undoes_in_reverse(client, write_flow, model, read_log):
    model.respond = lambda request: ScriptedResponse("never", resume_event=threading.Event())
    write_flow(
        f"nodes: {{inner: {format_undoable_node('sub')}, hang: {{type: sleep, seconds: 999, after: inner}}}}",
        "sub.yaml",
    )
    record = client.run(
        write_flow(f"""
        nodes:
          first: {format_undoable_node("first")}
          broken: {{type: set, value: 1, after: first, undo: {{type: shell, command: ["false"]}}}}
          passes: {{type: loop, max: 2, after: broken, nodes: {{p: {format_undoable_node("pass {{ index }}")}}}}}
          sub: {{type: flow, file: sub.yaml, after: passes}}
          slow: {{type: llm, model: lab, prompt: x, undo: {format_log_node("never finished")}}}
          pause: {{type: sleep, seconds: 1, after: passes}}
          fail: {{type: shell, command: ["false"], after: pause}}
    """)
    )
    assert (record.status, record.error.node) == ("failed", "fail")
    assert read_log() == ["undo sub", "undo pass 1", "undo pass 0", "undo first"]
    assert (record.nodes["slow"].status, record.nodes["sub"].status) == ("cancelled", "cancelled")
    assert (record.undos["broken"].error.type, record.undos["first"].status) == ("command", "completed")
    assert model.active == 0


def test_handled_failure_undoes_only_nested_nodes(client, write_flow, read_log):
    record = client.run(
        write_flow(f"""
        nodes:
          kept: {format_undoable_node("kept")}
          each:
            type: map
            after: kept
            over: [2, 1, 0, 5]
            concurrency: 1
            on_error: {{output: {{results: []}}}}
            nodes:
              hold: {format_undoable_node("{{ item }}")}
              divide: {{type: set, value: "{{{{ 1 / item }}}}", after: hold}}
        outputs: {{error: "{{{{ each.error.message }}}}"}}
    """)
    )
    assert (record.status, read_log()) == ("completed", ["undo 0", "undo 1", "undo 2"])
    assert record.outputs["error"].startswith("each[2].divide: division by zero")


def test_output_error_fails_and_undoes_run(client, write_flow, read_log):
    record = client.run(
        write_flow(f"nodes: {{a: {format_undoable_node('a')}}}\noutputs: {{x: 'is {{{{ a.error }}}}'}}")
    )
    assert (record.status, record.error.type, read_log()) == ("failed", "template", ["undo a"])


def test_cancel_closes_request_and_undoes_run(client, write_flow, model, read_log):
    model.script(ScriptedResponse("one two", resume_event=threading.Event(), pause_after_fragments=1))
    run_id = client.start(
        write_flow(f"nodes: {{a: {format_undoable_node('a')}, b: {{type: llm, model: lab, prompt: x, after: a}}}}")
    )
    model.wait(lambda: model.active == 1)
    record = client.cancel(run_id)
    assert (record.status, record.nodes["b"].status, read_log()) == ("cancelled", "cancelled", ["undo a"])
    model.wait(lambda: model.requests[0].client_disconnected)


def test_cancel_interrupts_retry_delay(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=500)
    run_id = client.start(write_flow("nodes: {a: {type: llm, model: lab, prompt: x, retry_interval: 9999}}"))
    wait_until(lambda: client.calls(run_id, "a"))
    assert (client.cancel(run_id).status, len(model.requests)) == ("cancelled", 1)


def test_body_applies_configured_timeout_and_retries(client, write_flow, read_log):
    record = client.run(
        write_flow(f"""
        nodes:
          body:
            type: loop
            max: 1
            timeout: 3
            retries: 1
            retry_interval: 0
            nodes: {{a: {format_undoable_node("a")}, hang: {{type: sleep, seconds: 999, after: a}}}}
    """)
    )
    assert (record.error.type, record.error.attempts, read_log()) == ("timeout", 2, ["undo a", "undo a"])
