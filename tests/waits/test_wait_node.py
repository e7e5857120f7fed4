"""The `wait` node with `signal`, and the timers of requests."""

import time
from collections import Counter
from itertools import islice

import pytest

import perdure
from perdure_flow.errors import Conflict, FlowError, NotFound, UsageError
from perdure_workflows.runtime import activity_scheduler
from support.commands import TerminalCommand, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.temporal_calls import call_temporal, describe_workflow
from support.web_server import run_web_server

SINGLE_WAIT = """
    nodes:
      done: {type: wait, schema: {type: object, properties: {count: {type: integer}}, required: [count]}}
    outputs: {data: "{{ done.data }}", timed_out: "{{ done.timed_out }}"}
"""
WAIT_AFTER_APPROVAL = """
    nodes:
      gate: {type: approval, message: Start?}
      each: {type: map, after: gate, over: [1, 2], nodes: {done: {type: wait}}, outputs: {data: "{{ done.data }}"}}
    outputs: {results: "{{ each.results }}"}
"""


def iter_reminders(client, run_id):
    """Yield reminders as they occur. With short intervals, the run may never be found idle on a slow machine."""
    return (event for event in client.events(run_id, through_requests=True) if event.type == "reminder")


def test_signal_first_valid_event_wins(client, write_flow):
    record = client.run(write_flow(SINGLE_WAIT))
    assert (record.status, record.nodes["done"].status) == ("waiting", "waiting")
    assert [(request.kind, request.node) for request in record.requests] == [("wait", "done")]
    with pytest.raises(FlowError, match="count"):
        client.signal(record.id, "done", {"count": "many"})
    data = {"count": 1, "text": "{{ 7 * 7 }}"}
    assert client.signal(record.id, "done", data).outputs == {"data": data, "timed_out": False}
    assert client.signal(record.id, "done", data).status == "completed"
    with pytest.raises(Conflict, match="already has another event"):
        client.signal(record.id, "done", {"count": 2})
    assert [(action.kind, action.target) for action in client.show(record.id).actions] == [("signal", "done")]


def test_approve_and_reject_never_answer_wait(client, write_flow):
    record = client.run(write_flow(SINGLE_WAIT))
    for request in (None, "done", record.requests[0].id):
        for approved in (True, False):
            with pytest.raises(UsageError, match="perdure signal"):
                client.answer(record.id, request, approved=approved)
    assert record.id not in [request.run for request in client.requests(limit=1000)]
    assert record.id in [request.run for request in client.requests(limit=1000, waits=True)]
    assert client.cancel(record.id).status == "cancelled"
    with pytest.raises(Conflict, match="has ended"):
        client.signal(record.id, "done", {"count": 1})


def test_approve_without_request_name_skips_open_wait(client, write_flow):
    record = client.run(write_flow("nodes: {done: {type: wait}, review: {type: approval, message: Send?}}"))
    assert [request.node for request in client.approve(record.id).requests] == ["done"]
    assert client.signal(record.id, "done").nodes["done"].output["data"] is None


def test_temporal_signals_never_answer_wait(client, write_flow):
    record = client.run(write_flow("nodes: {done: {type: wait}, review: {type: approval, message: Send?}}"))
    wait_id = next(request.id for request in record.requests if request.kind == "wait")

    async def send_signals(temporal):
        handle = temporal.get_workflow_handle(record.id)
        await handle.signal("approve", {"request": wait_id, "data": 1})
        await handle.signal("approve")

    call_temporal(send_signals)
    wait_until(lambda: client.show(record.id).nodes["review"].status == "completed")
    assert [request.node for request in client.wait(record.id).requests] == ["done"]
    assert client.signal(record.id, "done", 2).nodes["done"].output["data"] == 2


def test_wait_timeout_retries_enclosing_body(client, write_flow):
    flow = write_flow("""
        nodes:
          job:
            type: map
            over: [1]
            retries: 1
            retry_interval: 0
            nodes:
              first: {type: wait}
              second: {type: wait, after: first, timeout: "{{ first.data }}"}
    """)
    run_id = client.run(flow).id
    client.send_signal(run_id, "job.first", 0.01)
    wait_until(lambda: [request.node for request in client.show(run_id).requests] == ["job~2[0].first"])
    client.send_signal(run_id, "job[0].second", "early")
    assert client.signal(run_id, "job.first", 3600).status == "completed"
    assert client.steps(run_id)["job~2[0].second"].output["data"] == "early"


def test_signal_before_wait_opens_is_kept(client, write_flow):
    record = client.run(write_flow(WAIT_AFTER_APPROVAL))
    with pytest.raises(UsageError, match=r"complete path, such as each\[0\]\.done"):
        client.send_signal(record.id, "each.done", 1)
    with pytest.raises(NotFound, match=r"did you mean 'each\.done'"):
        client.send_signal(record.id, "done", 1)
    with pytest.raises(UsageError, match="use `approve` or `reject`"):
        client.send_signal(record.id, "gate", 1)
    client.send_signal(record.id, "each[1].done", "early")
    assert [request.node for request in client.approve(record.id).requests] == ["each[0].done"]
    assert client.signal(record.id, "each.done", "open").outputs == {"results": [{"data": "open"}, {"data": "early"}]}


def test_signal_to_wait_that_cannot_start_is_refused(client, write_flow):
    flow = write_flow("""
        nodes:
          each: {type: map, over: [1, 2], nodes: {done: {type: wait}}}
          passes: {type: loop, max: 2, nodes: {done: {type: wait}}}
          skipped: {type: map, when: "false", over: [1], nodes: {done: {type: wait}}}
    """)
    run_id = client.run(flow).id
    for path in ("each[2].done", "passes[2].done"):
        with pytest.raises(NotFound, match="less than 2"):
            client.send_signal(run_id, path)
    with pytest.raises(Conflict, match="will not start"):
        client.send_signal(run_id, "skipped[0].done")
    client.send_signal(run_id, "passes[1].done")
    client.cancel(run_id)


def test_signal_while_paused_takes_effect_at_resume(client, write_flow):
    record = client.run(write_flow(SINGLE_WAIT))
    client.pause(record.id)
    assert client.signal(record.id, "done", {"count": 1}).status == "paused"
    assert client.resume(record.id).outputs["data"] == {"count": 1}


@pytest.mark.parametrize("on_timeout", ["fail", "continue"])
def test_wait_templated_timeout_applies_on_timeout(client, write_flow, on_timeout):
    flow = write_flow(f"""
        inputs: {{seconds: {{type: number}}}}
        nodes: {{done: {{type: wait, timeout: "{{{{ inputs.seconds }}}}", on_timeout: {on_timeout}}}}}
    """)
    record = client.wait(client.start(flow, {"seconds": 0.05}), through_requests=True)
    if on_timeout == "fail":
        assert (record.error.type, record.error.node) == ("timeout", "done")
    else:
        assert record.nodes["done"].output == {"data": None, "timed_out": True, "error": None}


def test_request_invalid_rendered_timer_fails_step(client, write_flow):
    flow = write_flow("""
        nodes:
          each:
            type: map
            over: [-1, soon, true, [1], nan, overflow]
            max_failures: 6
            nodes:
              ask: {type: approval, message: Hi, reminder_interval: "{{ 10 ** 400 if item == 'overflow' else item }}"}
    """)
    failures = client.run(flow).nodes["each"].output["failures"]
    assert ["`reminder_interval` must be a number" in item["error"]["message"] for item in failures] == [True] * 6


def test_wait_timed_out_under_pause_waits_again_or_is_skipped(client, write_flow):
    text = "nodes: {done: {type: wait, timeout: 0.05, on_error: pause}}\noutputs: {data: '{{ done.data }}'}"
    run_ids = [client.start(write_flow(text)) for _ in range(2)]
    for run_id in run_ids:
        wait_until(lambda run_id=run_id: client.show(run_id).status == "paused")
    assert client.skip(run_ids[0], "done", {"data": "given"}).outputs == {"data": "given"}
    record = client.resume(run_ids[1], flow=write_flow(text.replace("0.05", "3600")))
    assert [request.kind for request in record.requests] == ["wait"]
    client.pause(record.id)
    with pytest.raises(UsageError, match="done is waiting for its event"):
        client.resume(record.id, flow=write_flow(text))
    client.send_signal(record.id, "done", "sent")
    assert client.resume(record.id).outputs == {"data": "sent"}


def test_early_event_invalid_after_flow_edit_is_discarded(client, write_flow):
    text = """
        nodes:
          first: {type: fail, message: Broken, on_error: pause}
          done: {type: wait, after: first, schema: {type: string}}
        outputs: {data: "{{ done.data }}"}
    """
    record = client.run(write_flow(text))
    client.send_signal(record.id, "done", "text")
    edited_flow = write_flow(
        text.replace("type: fail, message: Broken", "type: set, value: 1").replace("string", "number")
    )
    assert client.resume(record.id, flow=edited_flow).status == "waiting"
    assert client.signal(record.id, "done", 2).outputs == {"data": 2}


def test_open_requests_send_reminder_notifications(client, write_flow):
    with run_web_server() as receiver:
        flow = write_flow(f"""
            notifications: [{{events: [reminder], url: '{receiver.url}'}}]
            nodes:
              done: {{type: wait, reminder_interval: 0.3}}
              review: {{type: approval, message: Hi, reminder_interval: '{{{{ 0.3 }}}}'}}
              gated: {{type: set, value: 1, approve: {{reminder_interval: 0.3, timeout: '{{{{ 3600 }}}}'}}}}
              each: {{type: map, over: [1], nodes: {{done: {{type: wait, reminder_interval: 0.3}}}}}}
        """)
        run_id = client.start(flow)
        counts = Counter()
        for event in iter_reminders(client, run_id):
            counts[event.node] += 1
            if len(counts) == 4 and min(counts.values()) >= 2:
                break
        wait_until(lambda: receiver.requests)
        assert client.cancel(run_id).status == "cancelled"
    assert b'"reminder"' in receiver.requests[0].body


def test_reminders_missed_without_worker_become_one(shared_home, write_flow):
    interval_seconds = 0.3
    flow = write_flow(f"nodes: {{done: {{type: wait, reminder_interval: {interval_seconds}}}}}")
    with perdure.Client(home=shared_home) as first_client:
        run_id = first_client.start(flow)
        (request,) = wait_until(lambda: first_client.show(run_id).requests)
    time.sleep(4 * interval_seconds)
    with perdure.Client(home=shared_home) as second_client:
        takeover_seconds = time.time() - request.created.timestamp()
        second_client.take_over(run_id)
        reminder_seconds = (event.data["seconds"] for event in iter_reminders(second_client, run_id))
        *_, fourth_seconds = islice((seconds for seconds in reminder_seconds if seconds > takeover_seconds), 4)
        second_client.cancel(run_id)
    # Only a reminder that was in progress, and one for the missed intervals, are due at once. Delays cannot fail this.
    assert fourth_seconds - takeover_seconds >= 2 * interval_seconds


def test_reminders_continue_as_new_and_keep_early_event(client, write_flow, monkeypatch):
    monkeypatch.setattr(activity_scheduler, "MAX_LOCAL_STEPS", 8)
    flow = write_flow("""
        nodes:
          first: {type: wait, reminder_interval: 0.01}
          second: {type: wait, after: first}
        outputs: {data: "{{ [first.data, second.data] }}"}
    """)
    run_id = client.start(flow)
    client.send_signal(run_id, "second", 2)
    first_history_id = describe_workflow(run_id).run_id
    wait_until(lambda: describe_workflow(run_id).run_id != first_history_id)
    assert client.signal(run_id, "first", 1).outputs == {"data": [1, 2]}


@pytest.mark.parametrize(
    "delayed_nodes",
    [
        "delay: {type: sleep, seconds: 0.5}",
        "delay: {type: map, over: [1], retries: 1, retry_interval: 0.5, timeout: 0.01, on_error: {output: {}},"
        " nodes: {slow: {type: sleep, seconds: 60}}}",
    ],
    ids=["sleep", "retry"],
)
def test_run_and_batch_with_timer_beside_approval_keep_working(client, write_flow, tmp_path, delayed_nodes):
    flow = write_flow(f"""
        inputs: {{name: {{default: a}}}}
        nodes:
          review: {{type: approval, message: Send?, timeout: 86400}}
          {delayed_nodes}
          remind: {{type: set, after: delay, value: sent}}
    """)
    record = client.run(flow)
    assert (record.status, record.nodes["remind"].status) == ("waiting", "completed")
    (tmp_path / "rows.csv").write_text("name\nb\nc\n")
    batch = client.batch(flow, tmp_path / "rows.csv")
    assert [client.show(row.run).nodes["remind"].status for row in client.batch_rows(batch.id)] == ["completed"] * 2


def test_commands_exit_at_wait_and_name_signal(write_flow):
    flow = write_flow(SINGLE_WAIT.replace("type: wait,", "type: wait, timeout: 86400,"))
    with TerminalCommand("run", flow, "--id", "wait-on-terminal") as command:
        assert command.wait().status == 3
        assert "Approve?" not in command.screen
    shown = run_cli("resume", "wait-on-terminal")
    assert shown.status == 3
    assert "perdure signal wait-on-terminal done --data JSON" in shown.stderr
    assert "perdure approve" not in shown.stderr
    assert "perdure serve" in shown.stderr
    result = run_cli("signal", "wait-on-terminal", "done", "--data", '{"count": 3}', "--json")
    assert (result.status, result.json["outputs"]["data"]) == (0, {"count": 3})


def test_wait_as_tool_returns_event_to_model(client, model, write_flow):
    model.script(ScriptedResponse(tool_calls=[("await_reply", {})]), "Done.")
    flow = write_flow("""
        tools: {await_reply: {description: Waits., run: {type: wait}}}
        nodes: {agent: {type: llm, model: lab, prompt: Go, tools: [await_reply]}}
    """)
    record = client.run(flow)
    assert client.signal(record.id, "agent.await_reply", {"word": "ready"}).status == "completed"
    assert "ready" in model.requests[-1].body["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ("a: {type: set, value: '{{ run.callback_urls.don }}'}, done: {type: wait}", "did you mean 'done'"),
        ("a: {type: set, value: '{{ run.callback_urls.b }}'}, b: {type: sleep, seconds: 1}", "only a `wait` has"),
        ("a: {type: set, value: '{{ run.callback_urls }}'}", "no `wait` node in scope"),
        (
            "a: {type: set, value: '{{ run.callback_urls.done }}'},"
            " m: {type: map, over: [], nodes: {done: {type: wait}}}",
            "no `wait` node 'done' in scope",
        ),
        ("done: {type: wait, retries: 1}", "a wait is not retried"),
        ("done: {type: wait, timeout: soon}", "must be a number of seconds"),
        ("done: {type: wait, reminder_interval: -1}", "must be a number of seconds"),
        ("done: {type: wait, timeout: '{{ missing }}'}", "unknown name 'missing'"),
        ("done: {type: set, value: 1, approve: {reminder_interval: '{{ missing }}'}}", "unknown name 'missing'"),
    ],
)
def test_check_invalid_wait_reports_one_error(write_flow, nodes, expected_message):
    (fault,) = perdure.check(write_flow(f"nodes: {{{nodes}}}"))
    assert expected_message in fault.message
