"""Callback URLs: their responses, their scope, and which of them a rerun or a retry keeps."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from perdure.waits.events import MAX_EVENT_BYTES
from perdure_flow.errors import UsageError
from support.commands import run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse

JOB = """
    inputs: {name: {default: a}}
    nodes:
      submit: {POST_TO /jobs, json: {callback: "{{ run.callback_urls.done }}", name: "{{ inputs.name }}"}}
      done: {type: wait, after: submit, schema: {not: {type: boolean}}}
      store: {POST_TO /store, json: {data: "{{ done.data }}"}}
    outputs: {data: "{{ done.data }}"}
"""
UNDONE_JOB = JOB.replace("json: {callback", "undo: {POST_TO /cancel}, json: {callback")
INDIRECT_JOB = UNDONE_JOB.replace("run.callback_urls.done", "link.value").replace(
    "nodes:", 'nodes:\n      link: {type: set, value: "{{ run.callback_urls.done }}"}'
)
UNORDERED_JOB = UNDONE_JOB.replace("after: submit, ", "")
JOB_PER_ITEM = """
    inputs: {names: {type: array}}
    nodes:
      each:
        type: map
        over: "{{ inputs.names }}"
        nodes:
          submit: {POST_TO /jobs, json: {callback: "{{ run.callback_urls.done }}", name: "{{ item }}"}}
          done: {type: wait, after: submit}
        outputs: {data: "{{ done.data }}"}
    outputs: {results: "{{ each.results }}"}
"""


@pytest.fixture
def post(server):
    """Return a function that posts JSON to a callback URL with no token, and returns the status code."""
    with httpx.Client(timeout=60) as http:
        yield lambda url, data: http.post(url, json=data).status_code


def wait_for_end(client, run_id):
    return client.wait(run_id, through_requests=True)


def test_callback_responses_follow_first_valid_event(client, write_job_flow, vendor, server):
    record = client.run(write_job_flow(JOB))
    (url,) = vendor.urls
    with httpx.Client() as http:
        responses = [
            http.get(url),
            http.post(url[:-40] + "0" * 40, json=1),
            http.post(f"{server.url}/callbacks/unknown", json=1),
            http.post(url, content=b"{"),
            http.post(url, content=b"NaN"),
            http.post(url, json=True),
            http.post(url, content=b"[" * 5000 + b"]" * 5000),
            http.post(url, json="x" * MAX_EVENT_BYTES),
        ]
        assert [response.status_code for response in responses] == [405, 404, 404, 400, 400, 422, 400, 413]
        assert client.show(record.id).status == "waiting"
        data = {"text": "{{ run.id }}", "padding": "x" * 3_000_000}
        responses += [http.post(url, json=data), http.post(url, json="second")]
    assert [response.json() for response in responses[-2:]] == [{"status": "accepted"}, {"status": "duplicate"}]
    assert not any(record.id in response.text or "done" in response.text for response in responses)
    record = wait_for_end(client, record.id)
    assert record.outputs == {"data": data}
    assert [(action.actor, action.kind) for action in record.actions] == [("callback", "signal")]


def test_concurrent_callbacks_accept_exactly_one(client, write_job_flow, vendor):
    record = client.run(write_job_flow(JOB))
    with httpx.Client() as http, ThreadPoolExecutor(8) as executor:
        statuses = list(executor.map(lambda number: http.post(vendor.urls[0], json=number).json()["status"], range(8)))
    assert statuses.count("accepted") == 1
    assert wait_for_end(client, record.id).outputs == {"data": statuses.index("accepted")}


def test_callback_urls_differ_for_each_item_pass_and_subflow_call(client, write_job_flow, vendor, post):
    write_job_flow(JOB, "job.yaml")
    flow = write_job_flow("""
        nodes:
          all_done: {type: wait}
          each:
            type: map
            over: [a, b]
            nodes:
              job: {type: flow, file: job.yaml, inputs: {name: "{{ item }}"}}
              passes:
                type: loop
                max: 2
                nodes:
                  submit:
                    {POST_TO /jobs, json: {callback: "{{ run.callback_urls.done }}", name: "{{ item ~ index }}"}}
                  done: {type: wait, after: submit}
                outputs: {data: "{{ done.data }}", url: "{{ run.callback_urls.done }}"}
            outputs:
              data: "{{ [job.data, passes.state.data] }}"
              urls: "{{ [passes.state.url, run.callback_urls.all_done] }}"
        outputs: {results: "{{ each.results }}", url: "{{ run.callback_urls.all_done }}"}
    """)
    run_id = client.start(flow)
    for index in range(6):
        wait_until(lambda index=index: len(vendor.bodies) > index)
        assert post(vendor.bodies[index]["callback"], vendor.bodies[index]["name"]) == 200
    client.send_signal(run_id, "all_done")
    outputs = wait_for_end(client, run_id).outputs
    urls = {body["name"]: body["callback"] for body in vendor.bodies}
    assert len({*urls.values(), outputs["url"]}) == 7
    assert outputs["results"] == [
        {"data": [name, f"{name}1"], "urls": [urls[f"{name}1"], outputs["url"]]} for name in "ab"
    ]


def test_callback_after_timeout_gets_410_and_reaches_rerun(client, write_job_flow, vendor, post):
    record = wait_for_end(
        client, client.start(write_job_flow(JOB.replace("type: wait,", "type: wait, timeout: 0.05,")))
    )
    assert record.error.type == "timeout"
    assert [post(vendor.urls[0], data) for data in ("late", "later")] == [410, 410]
    assert client.rerun(record.id).outputs == {"data": "late"}
    assert len(vendor.urls) == 1


def test_callback_while_paused_at_timeout_reaches_resumed_wait(client, write_job_flow, vendor, post):
    run_id = client.start(write_job_flow(JOB.replace("type: wait,", "type: wait, timeout: 0.05, on_error: pause,")))
    wait_until(lambda: client.show(run_id).status == "paused")
    assert post(vendor.urls[0], "in the pause") == 200
    assert client.resume(run_id).outputs == {"data": "in the pause"}


def test_rerun_that_reuses_submission_keeps_url(client, write_job_flow, vendor, post):
    record = client.cancel(client.run(write_job_flow(JOB)).id)
    record = client.cancel(client.rerun(record.id).id)
    vendor.failing_paths.add("/store")
    record = client.rerun(record.id)
    assert post(vendor.urls[0], "first") == 200
    assert wait_for_end(client, record.id).error.node == "store"
    vendor.failing_paths.clear()
    record = client.rerun(record.id, flow=write_job_flow(JOB.replace("/store", "/archive")))
    assert (record.outputs, record.nodes["done"].reused) == ({"data": "first"}, True)
    record = client.rerun(record.id, "done")
    assert post(vendor.urls[0], "second") == 200
    assert wait_for_end(client, record.id).outputs == {"data": "second"}
    assert len(vendor.urls) == 1


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (UNDONE_JOB, {}),
        (INDIRECT_JOB, {}),
        (UNORDERED_JOB, {}),
        (JOB, {"from_node": "submit"}),
        (JOB, {"inputs": {"name": "b"}}),
        (JOB.replace("after: submit, ", ""), {"inputs": {"name": "b"}}),
    ],
    ids=["undone", "indirect", "unordered", "from", "changed", "changed-unordered"],
)
def test_rerun_that_repeats_submission_replaces_url(client, write_job_flow, vendor, post, text, options):
    vendor.failing_paths.add("/store")
    record = client.run(write_job_flow(text))
    assert post(vendor.urls[0], "old job") == 200
    assert wait_for_end(client, record.id).status == "failed"
    vendor.failing_paths.clear()
    record = client.rerun(record.id, **options)
    old_url, new_url = vendor.urls
    post(old_url, "old job again")
    assert client.wait(record.id).status == "waiting"
    assert post(new_url, "new job") == 200
    assert wait_for_end(client, record.id).outputs == {"data": "new job"}
    assert client.rerun(record.id, "store").outputs == {"data": "new job"}
    assert len(vendor.urls) == 2


def test_rerun_of_uncertain_submission_keeps_url(client, write_job_flow, vendor, post):
    vendor.disconnecting_paths.add("/jobs")
    record = client.run(write_job_flow(JOB), on_error="interrupt")
    assert (record.status, record.uncertain) == ("failed", ["submit"])
    vendor.disconnecting_paths.clear()
    record = client.approve(client.rerun(record.id).id)
    # The vendor may discard the repeat by its idempotency key, and call the URL of the first request.
    assert vendor.urls == [vendor.urls[0]] * 2
    assert post(vendor.urls[0], "event") == 200
    assert wait_for_end(client, record.id).outputs == {"data": "event"}


def test_rerun_that_repeats_another_recipient_keeps_url(client, write_job_flow, vendor, post):
    audit = "audit: {POST_TO /audit, after: submit, json: {callback: '{{ run.callback_urls.done }}'}}"
    record = client.run(write_job_flow(JOB.replace("nodes:", f"nodes:\n      {audit}")))
    record = client.rerun(client.cancel(record.id).id, "audit")
    assert len(vendor.urls) == 3
    assert len(set(vendor.urls)) == 1
    assert post(vendor.urls[0], "event") == 200
    assert wait_for_end(client, record.id).outputs == {"data": "event"}


def test_rerun_that_replaces_url_repeats_its_other_recipients(client, write_job_flow, vendor, post):
    audit = "audit: {POST_TO /audit, json: {callback: '{{ run.callback_urls.done }}'}}"
    record = client.run(write_job_flow(JOB.replace("nodes:", f"nodes:\n      {audit}")))
    record = client.rerun(client.cancel(record.id).id, "submit")
    old_url, _, new_url, _ = vendor.urls
    assert vendor.urls == [old_url, old_url, new_url, new_url]
    assert [post(old_url, "old job"), post(new_url, "new job")] == [410, 200]
    assert wait_for_end(client, record.id).outputs == {"data": "new job"}


@pytest.mark.parametrize("is_wait_inside", [True, False])
def test_retried_body_replaces_url(client, write_job_flow, vendor, post, model, is_wait_inside):
    model.script(ScriptedResponse(status=503), "Good.")
    flow = write_job_flow(f"""
        nodes:
          job:
            type: map
            over: [1]
            retries: 1
            retry_interval: 0
            nodes:
              submit: {{POST_TO /jobs, json: {{callback: "{{{{ run.callback_urls.done }}}}"}}}}
              check: {{type: llm, model: lab, after: submit, prompt: Check, retries: 0}}
              {"done: {type: wait, after: check}" if is_wait_inside else ""}
          {"" if is_wait_inside else "done: {type: wait, after: job}"}
    """)
    record = client.run(flow)
    old_url, new_url = vendor.urls
    post(old_url, "old job")
    assert client.wait(record.id).status == "waiting"
    assert post(new_url, "new job") == 200
    wait_for_end(client, record.id)
    assert [step.output["data"] for step in client.steps(record.id).values() if step.type == "wait"] == ["new job"]


def test_rerun_with_reordered_items_moves_urls(client, write_job_flow, vendor, post):
    record = client.cancel(client.run(write_job_flow(JOB_PER_ITEM), {"names": ["a", "b", "c"]}).id)
    record = client.rerun(record.id, inputs={"names": ["b", "a", "d"]})
    assert sorted(body["name"] for body in vendor.bodies) == ["a", "b", "c", "d"]
    statuses = {body["name"]: post(body["callback"], body["name"]) for body in vendor.bodies}
    assert statuses == {"a": 200, "b": 200, "c": 410, "d": 200}
    assert wait_for_end(client, record.id).outputs == {"results": [{"data": name} for name in "bad"]}


def test_retried_batch_rows_keep_their_urls(client, write_job_flow, vendor, post, tmp_path):
    (tmp_path / "rows.csv").write_text("name\na\nb\n")
    batch = client.batch(write_job_flow(JOB), tmp_path / "rows.csv")
    client.cancel_batch(batch.id)
    assert client.resume_batch(batch.id, retry_failed=True).waiting == 2
    assert [post(body["callback"], body["name"]) for body in vendor.bodies] == [200, 200]
    client.wait_batch(batch.id, through_requests=True)
    assert [row.outputs for row in client.batch_rows(batch.id)] == [{"data": "a"}, {"data": "b"}]


def test_show_reports_results_file_that_predates_callbacks(client, write_job_flow, vendor, post, tmp_path):
    (tmp_path / "rows.csv").write_text("name\na\nb\n")
    results_file = tmp_path / "results.csv"
    batch = client.batch(write_job_flow(JOB), tmp_path / "rows.csv", results_file, concurrency=1)
    assert [post(url, "event") for url in vendor.urls] == [200, 200]  # A waiting row holds no slot.
    wait_until(lambda: client.show_batch(batch.id).status == "completed")
    assert f"To write it again: perdure resume {batch.id}" in run_cli("show", batch.id).stdout
    client.resume_batch(batch.id)
    assert results_file.read_text().count("event,completed") == 2


def test_start_without_public_url_is_refused(client, write_flow, tmp_path):
    flow = write_flow(
        "nodes: {link: {type: set, value: '{{ run.callback_urls.done }}'}, done: {type: wait}}", "no_url.yaml"
    )
    (tmp_path / "rows.csv").write_text("name\na\n")
    with pytest.raises(UsageError, match="PERDURE_PUBLIC_URL"):
        client.start(flow)
    with pytest.raises(UsageError, match="PERDURE_PUBLIC_URL"):
        client.batch(flow, tmp_path / "rows.csv")
    assert client.runs(flow="no_url") == []


def test_server_continues_run_of_exited_command(write_job_flow, vendor, server, post):
    result = run_cli("run", write_job_flow(JOB, "from_command.yaml", server.directory), "--json")
    assert result.status == 3
    assert post(vendor.urls[0], "event") == 200
    wait_until(lambda: server.http.get(f"/api/runs/{result.json['id']}").json()["outputs"] == {"data": "event"})


def test_viewer_reads_masked_url_and_cannot_signal(write_job_flow, vendor, server):
    write_job_flow(
        INDIRECT_JOB.replace("nodes:", "nodes:\n      delay: {type: sleep, seconds: 3600}"),
        "job.yaml",
        server.directory,
    )
    record = server.run("job")  # A server responds although the sleep is pending.
    (url,) = vendor.urls
    assert record["nodes"]["link"]["output"]["value"] == url
    token = server.http.post("/api/tokens", json={"name": "callback-approver", "role": "approver"}).json()["token"]
    headers = {"authorization": f"Bearer {token}"}
    run_path = f"/api/runs/{record['id']}"
    for path in (run_path, f"{run_path}/steps", f"{run_path}/calls?node=submit"):
        response = server.http.get(path, headers=headers)
        assert "/callbacks/" in response.text
        assert url[-32:] not in response.text
    assert server.http.post(f"{run_path}/signal", json={"node": "done"}, headers=headers).status_code == 403
    statuses = [
        server.http.post(f"{run_path}/signal", json=body).status_code
        for body in ({"node": "other"}, {"node": "done", "data": True}, {"node": "done", "data": 1}, {"node": "done"})
    ]
    assert statuses == [404, 422, 200, 409]
    server.http.post(f"{run_path}/cancel", params={"wait": True})
