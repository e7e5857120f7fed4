"""Recording a finished run as a case that passes."""

import json
import sys
import threading
from pathlib import Path

import pytest

import perdure
from perdure.testing.recorder import record_case
from perdure_activities.runtime import provider_health
from perdure_flow.loader.document import read_document
from support.effects import create_note_node, read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server


@pytest.fixture
def record_run(flow_test, shared_home):
    """Return a function that records a run, asserts that the flow's cases pass, and returns the new case's data."""

    async def append_case(flow, run_id):
        async with perdure.AsyncClient(home=shared_home) as client:
            return await record_case(client, flow_test._runner, flow, run_id)

    def record(flow, run):
        recorded_case = flow_test._loop_thread.run(append_case(flow, run.id))
        flow_test(flow)
        return read_document(recorded_case.file).data[-1]

    return record


def test_record_agent_with_tools_approvals_and_retries(client, write_flow, model, record_run, tmp_path):
    server = json.dumps({"command": [sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py")]})
    flow = write_flow(
        f"""
        tools:
          pay:
            run: {create_note_node("{{ args.sum }}")}
            parameters: {{type: object, properties: {{sum: {{}}}}}}
            approve: true
          shop: {{mcp: {server}}}
        nodes:
          agent: {{type: llm, model: lab, prompt: Go, tools: [pay, shop], retry_interval: 0, schema: {{required: [n]}}}}
          ask: {{type: approval, message: "{{{{ agent.text }}}}", on_reject: continue}}
        outputs:
          results: "{{{{ agent.tool_results }}}}"
          data: "{{{{ agent.data }}}}"
          reason: "{{{{ ask.comment }}}}"
        """
    )
    calls = [("add", {"a": 1, "b": 2}), ("pay", {"sum": 9}), ("raise_error", {}), ("payy", {})]
    model.script(
        ScriptedResponse(status=500),
        ScriptedResponse("Let me see.", thought="Hm", tool_calls=calls),
        "not JSON",
        {"n": 3},
    )
    run = client.run(flow)
    client.approve(run.id, arguments={"sum": 5})
    run = client.reject(run.id, comment="no:\n  - way ")
    case = record_run(flow, run)
    assert case["expect"]["outputs"].keys() == {"results", "data", "reason"}
    assert case["mcp"] == {"shop": ["add", "raise_error"]}
    assert (read_notes(tmp_path), len(model.requests)) == (["5"], 4)


def test_record_bodies_files_and_nondeterministic_outputs(client, write_flow, model, record_run, tmp_path):
    write_flow(
        "nodes: {generate: {type: llm, model: lab, prompt: sub}}\noutputs: {text: '{{ generate.text }}'}", "sub.yaml"
    )
    (tmp_path / "input.txt").write_text("the file")
    flow = write_flow(
        """
        inputs: {doc: {type: file}}
        nodes:
          each:
            type: map
            over: [a, b, c]
            nodes:
              twice:
                type: loop
                max: 2
                state: {text: ""}
                nodes: {generate: {type: llm, model: lab, prompt: "{{ state.text }}{{ item }}"}}
                outputs: {text: "{{ generate.text }}"}
            outputs: {text: "{{ twice.state.text }}"}
          sub: {type: flow, file: sub.yaml}
        outputs: {texts: "{{ each.results }}", sub: "{{ sub.text }}", doc: "{{ inputs.doc.size }}", id: "{{ run.id }}"}
        """
    )
    (tmp_path / "flow.cases.yaml").write_bytes(b"\xef\xbb\xbf# Mine\r\n")
    case = record_run(flow, client.run(flow, {"doc": str(tmp_path / "input.txt")}))
    assert case["script"] == {"each.twice.generate": ["a", "aa", "b", "bb", "c", "cc"], "sub.generate": "sub"}
    assert case["expect"]["outputs"].keys() == {"texts", "sub", "doc"}
    assert (tmp_path / case["inputs"]["doc"]).read_text() == "the file"
    assert (tmp_path / "flow.cases.yaml").read_bytes().startswith(b"\xef\xbb\xbf# Mine\r\n\r\n- name: as run")


def test_record_failure_that_cancelled_other_steps(client, write_flow, model, record_run):
    flow = write_flow(
        f"""
        nodes:
          ask: {{type: approval, message: Unanswered}}
          pause: {{type: sleep, seconds: 1000}}
          late: {create_note_node("late", after=["pause"])}
          each:
            type: map
            over: [slow, bad, good]
            nodes: {{generate: {{type: llm, model: lab, prompt: "{{{{ item }}}}", undo: {create_note_node("undone")}}}}}
        """
    )
    never_released = threading.Event()
    release_failure = threading.Event()
    responses = {
        "slow": ScriptedResponse("x", resume_event=never_released),
        "bad": ScriptedResponse(status=400, resume_event=release_failure),
        "good": ScriptedResponse("fine"),
    }
    model.respond = lambda request: responses[request.prompt]
    run_id = client.start(flow)
    wait_until(lambda: getattr(client.steps(run_id).get("each[2].generate"), "status", "") == "completed")
    release_failure.set()
    case = record_run(flow, client.wait(run_id, through_requests=True))
    assert case["expect"]["error"] == {"type": "bad_request", "node": "each[1].generate"}
    assert "each[2].generate~undo" in case["expect"]["path"]


def test_record_rerun_on_thread(client, write_flow, model, record_run):
    flow = write_flow(
        """
        inputs: {message: {type: string}}
        nodes:
          first: {type: llm, model: lab, prompt: "{{ inputs.message }}", history: use}
          ask: {type: approval, after: first, message: "Sure?"}
          second: {type: llm, model: lab, after: ask, context: "{{ first.context }}", prompt: More}
        outputs: {contents: "{{ second.context | map(attribute='content') | join(' ') }}"}
        """
    )
    model.script("one", "two", "three", "four", "five")
    for message in ("A", "B"):
        run = client.approve(client.run(flow, {"message": message}, thread="recorded").id)
    case = record_run(flow, client.rerun(run.id, "second"))
    assert case["expect"]["outputs"] == {"contents": "A one B three More five"}
    assert (case["script"], case["approvals"]) == ({"first": "three", "second": "five"}, {"ask": "approve"})


def test_record_only_referenced_headers(client, write_flow, record_run):
    with run_web_server(lambda request: (200, {"Set-Cookie": "session=1", "ETag": "v7"}, {"ok": True})) as web:
        flow = write_flow(
            f"nodes: {{get: {{type: http, url: '{web.url}'}}}}\noutputs: {{tag: '{{{{ get.headers.etag }}}}'}}"
        )
        case = record_run(flow, client.run(flow))
    assert case["script"]["get"]["output"]["headers"] == {"etag": "v7"}
    assert case["expect"]["outputs"] == {"tag": "v7"}


def test_record_round_trips_yaml_edge_cases(client, write_flow, record_run):
    values = [
        "no",
        "1e3",
        "007",
        "null",
        " lead\n\ttab\n\n",
        "a\r\nb",
        "\x1b[0m\n\u2028\x85x",
        "{{ x }}",
        "2024-01-01",
        1e22,
    ]
    flow = write_flow(
        "inputs: {v: {}}\nnodes: {a: {type: set, value: '{{ inputs.v }}'}}\noutputs: {v: '{{ a.value }}'}"
    )
    assert record_run(flow, client.run(flow, {"v": values}))["expect"]["outputs"] == {"v": values}


def test_unrecordable_run_writes_no_file(client, write_flow, record_run, tmp_path):
    flow = write_flow("nodes: {ask: {type: approval, message: Hm}}")
    run = client.run(flow)
    with pytest.raises(perdure.UsageError, match="is waiting; only a completed or failed run"):
        record_run(flow, run)
    client.cancel(run.id)
    with pytest.raises(perdure.UsageError, match="is a run of flow, not of other"):
        record_run(write_flow("nodes: {a: {type: set, value: 1}}", "other.yaml"), run)
    flow = write_flow("nodes: {a: {type: set, value: \"{{ 1 // (run.id == 'lucky') }}\"}}")
    with pytest.raises(perdure.UsageError, match="its replay has a different outcome"):
        record_run(flow, client.run(flow, id="lucky"))
    assert list(tmp_path.glob("*.cases*")) == []


def test_record_batch_row_with_fallback_retry_and_manual_tools(client, write_flow, model, record_run):
    flow = write_flow(
        f"""
        inputs: {{n: {{type: integer}}}}
        nodes:
          again:
            type: loop
            max: 1
            retries: 1
            retry_interval: 0
            nodes:
              book: {create_note_node("book", undo=json.loads(create_note_node("unbook")))}
              generate: {{type: llm, model: lab, after: book, prompt: Hi, retries: 0}}
          pick:
            type: llm
            after: again
            model: {{model: lab/small, fallback: lab/large}}
            prompt: Pick
            tool_mode: manual
            tools: [{{name: add, parameters: {{type: object}}}}]
          cut: {{type: llm, model: lab, after: pick, prompt: Long, on_error: {{run: handle}}}}
          handle: {{type: set, value: "{{{{ cut.error.type }}}}"}}
        outputs:
          calls: "{{{{ pick.tool_calls }}}}"
          model: "{{{{ pick.config.model }}}}"
          reason: "{{{{ handle.value }}}}"
        """
    )
    # A batch probes a provider that has failed, to distinguish an outage from a bad row.
    model.script(
        ScriptedResponse(status=503),
        "OK",
        "fine",
        ScriptedResponse(status=401),
        ScriptedResponse(tool_calls=[("add", {})]),
    )
    model.script(ScriptedResponse("half", finish="length"))
    batch = client.wait_batch(client.start_batch(flow, [{"n": 1}]))
    run = client.show(client.batch_rows(batch.id)[0].run)
    assert run.status == "completed", (batch.message, run.error)
    assert (run.outputs["model"], len(run.undos)) == ("lab/large", 1)
    assert record_run(flow, run)["expect"]["outputs"] == run.outputs


def test_record_outages_resumes_and_skip(client, write_flow, model, record_run):
    flow = write_flow(
        """
        outage_timeout: 2
        nodes:
          a: {type: llm, model: lab, prompt: a, retry_interval: 0.01}
          b: {type: llm, model: lab, prompt: b, retry_interval: 100, after: a}
          c: {type: llm, model: lab, prompt: c, after: b}
          d: {type: fail, message: Always, after: c}
        outputs: {text: "{{ a.text }} {{ b.text }} {{ c.text }}"}
        """
    )
    statuses = [503, 503, "A", 503, 503, 401, "B", 400, 400]
    model.script(*(ScriptedResponse(status=status) if isinstance(status, int) else status for status in statuses))
    run = client.run(flow, on_error="pause")
    for _ in range(3):
        client.resume(run.id)
    client.skip(run.id, "c", {"text": "C"})
    client.resume(run.id)
    case = record_run(flow, client.skip(run.id, "d"))
    skip = {"action": "skip", "output": {"text": "C"}}
    assert case["on_pause"] == {"b": ["resume", "resume"], "c": ["resume", skip], "d": "skip"}
    assert (case["script"]["a"][0]["times"], case["script"]["b"][0]["duration"]) == (2, "unlimited")
    assert (case["on_error"], case["expect"]["outputs"]) == ("pause", {"text": "A B C"})
    assert [pause["node"] for pause in case["expect"]["pauses"]] == ["b", "b", "c", "c", "d"]


def test_record_failure_during_manual_pause(client, write_flow, model, record_run):
    release = threading.Event()
    model.script(ScriptedResponse(status=400, resume_event=release))
    flow = write_flow("nodes: {a: {type: llm, model: lab, prompt: a}}\noutputs: {text: '{{ a.text }}'}")
    run_id = client.start(flow)
    wait_until(lambda: model.requests)
    client.request_pause(run_id)
    release.set()
    client.wait(run_id)
    case = record_run(flow, client.skip(run_id, "a", {"text": "by hand"}))
    assert (case["script"]["a"]["pause"], case["expect"]["outputs"]) == (True, {"text": "by hand"})


def test_record_run_resumed_on_edited_flow(client, write_flow, model, record_run):
    text = """
        on_error: pause
        nodes:
          ask: {type: approval, message: Go}
          each:
            type: map
            over: [0, 1, 2]
            after: ask
            nodes: {share: {type: set, value: "{{ 6 // item }}"}}
            outputs: {value: "{{ share.value // (item - 1) }}"}
        outputs: {values: "{{ each.results | map(attribute='value') | list }}"}
    """
    run = client.run(write_flow(text))
    client.reject(run.id)
    client.resume(run.id)
    client.approve(run.id)
    flow = write_flow(text.replace("6 // item", "6 // (item or 1)"))
    client.resume(run.id, flow=flow)
    case = record_run(flow, client.skip(run.id, "each[1]", {"value": 0}))
    assert case["on_pause"] == {"ask": "resume", "each[1]": {"action": "skip", "output": {"value": 0}}}
    assert case["expect"]["outputs"] == {"values": [-6, 0, 3]}


def test_record_500_for_one_request(client, write_flow, model, record_run, monkeypatch):
    monkeypatch.setattr(provider_health, "_EVIDENCE_SECONDS", 0)
    model.respond = lambda request: ScriptedResponse(status=500) if request.prompt == "a" else "OK"
    flow = write_flow("nodes: {a: {type: llm, model: lab, prompt: a, retry_interval: 0.01}}")
    case = record_run(flow, client.run(flow))
    assert (case["script"]["a"]["cause"], case["expect"]["error"]["type"]) == ("request", "unavailable")


def test_record_rerun_with_nested_reuse_and_moved_items(client, write_flow, model, record_run, tmp_path):
    flow = write_flow(
        f"""
        inputs: {{items: {{type: array}}}}
        nodes:
          each:
            type: map
            over: "{{{{ inputs['items'] }}}}"
            concurrency: 1
            nodes:
              send: {create_note_node("{{ item }}", approve=True)}
              draft: {{type: llm, model: lab, prompt: "{{{{ item }}}}", after: send, on_error: pause}}
            outputs: {{text: "{{{{ draft.text }}}}"}}
        outputs: {{texts: "{{{{ each.results | map(attribute='text') | join }}}}"}}
        """
    )
    model.script(ScriptedResponse(status=400))
    run = client.approve(client.run(flow, {"items": ["a"]}).id)
    client.skip(run.id, "each[0].draft", {"text": "A"})
    run = client.approve(client.rerun(run.id, inputs={"items": ["b", "a"]}).id)
    case = record_run(flow, run)
    assert (case["expect"]["outputs"], read_notes(tmp_path)) == (run.outputs, ["a", "b"])
