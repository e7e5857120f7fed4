import getpass
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import perdure
from perdure_flow.errors import SetupError
from perdure_worker.temporal.gateway import WorkflowGateway
from support.api_server import assert_rejected
from support.commands import run_cli
from support.flows import wait_until
from support.temporal_calls import call_temporal

USER = f"user:{getpass.getuser()}"
ASK_FLOW = """
    nodes: {review: {type: approval, message: "Go on?", on_reject: continue}}
    outputs: {actor: "{{ review.actor }}"}
"""
FAILING_FLOW = "nodes: {check: {type: shell, command: ['false']}}"


def summarize(actions):
    assert all(action.confirmed for action in actions)
    return [(action.actor, action.kind) for action in actions]


def send_signal(run_id, name):
    call_temporal(lambda temporal: temporal.get_workflow_handle(run_id).signal(name))


def test_approval_names_its_token_in_outputs_record_and_commands(api_server, sign_in):
    run = api_server.run("ask")
    request_id = run["requests"][0]["id"]
    approver = sign_in("approver")
    outcome_url = f"/api/runs/{run['id']}/requests/{request_id}"
    assert approver.get(outcome_url).json()["outcome"] == "open"
    record = approver.post(f"/api/runs/{run['id']}/approve?wait=true", json={"comment": "fine\x1b[2J"}).json()
    actor = f"token:{approver.token_name}"
    assert record["outputs"] == {"actor": actor}
    assert approver.get(outcome_url).json()["outcome"] == "approved"
    (action,) = record["actions"]
    assert (action["actor"], action["kind"], action["target"]) == (actor, "approve", "review")
    assert action["details"] == {"request": request_id, "comment": "fine\x1b[2J"}
    assert run_cli("actions", "--actor", actor, "--json").json == [action]
    assert re.search(rf'{actor} +approve +review comment="fine\\u001b', run_cli("show", run["id"]).stdout)


def test_concurrent_answers_record_only_the_accepted_one(api_server, sign_in, client):
    run = api_server.run("ask")
    approvers = [sign_in("approver") for _ in range(6)]

    def answer(index):
        verb = "approve" if index % 2 else "reject"
        body = {"request": run["requests"][0]["id"], "comment": approvers[index].token_name}
        return approvers[index].post(f"/api/runs/{run['id']}/{verb}?wait=true", json=body).status_code

    with ThreadPoolExecutor(len(approvers)) as executor:
        assert sorted(executor.map(answer, range(len(approvers)))) == [200] * 3 + [409] * 3
    record = client.show(run["id"])
    output = record.nodes["review"].output
    assert summarize(record.actions) == [(f"token:{output['comment']}", "approve" if output["approved"] else "reject")]


def test_expired_request_has_no_actor(client, write_flow):
    flow = write_flow("nodes: {review: {type: approval, message: Hi, timeout: 0.01, on_reject: continue}}")
    record = client.wait(client.start(flow), through_requests=True)
    assert (record.nodes["review"].output["actor"], record.actions) == (None, [])


def test_python_operations_record_os_user_in_order(client, write_flow):
    run_id = client.run(write_flow(ASK_FLOW)).id
    client.pause(run_id, "lunch")
    client.resume(run_id)
    client.cancel(run_id)
    client.cancel(run_id)
    with pytest.raises(perdure.Conflict):
        client.pause(run_id)
    rerun = client.rerun(run_id)
    actions = client.show(run_id).actions
    assert summarize(actions) == [(USER, kind) for kind in ("pause", "resume", "cancel", "rerun")]
    assert (actions[0].details, actions[-1].details) == ({"reason": "lunch"}, {"rerun": rerun.id})
    assert client.reject(rerun.id).outputs == {"actor": USER}


def test_operations_that_fail_in_outage_stay_unconfirmed(client, write_flow, monkeypatch):
    async def raise_outage(*_):
        raise SetupError("Temporal is unavailable")

    run_id = client.run(write_flow(ASK_FLOW)).id
    with monkeypatch.context() as patch:
        patch.setattr(WorkflowGateway, "pause_run", raise_outage)
        patch.setattr(WorkflowGateway, "cancel", raise_outage)
        for operation in (client.request_pause, client.request_cancel):
            with pytest.raises(SetupError):
                operation(run_id)
    assert re.search(r"pause \(unconfirmed\).*\n.*cancel \(unconfirmed\)", run_cli("show", run_id).stdout)
    actions = client.cancel(run_id).actions
    assert [(action.kind, action.confirmed) for action in actions] == [("pause", False), ("cancel", True)]


def test_direct_signals_record_temporal(client, write_flow):
    flow = write_flow(ASK_FLOW)
    run_id = client.run(flow).id
    send_signal(run_id, "pause")
    wait_until(lambda: client.show(run_id).status == "paused")
    send_signal(run_id, "resume")
    wait_until(lambda: client.show(run_id).status == "waiting")
    send_signal(run_id, "approve")
    record = client.wait(run_id, through_requests=True)
    assert record.outputs == {"actor": "temporal"}
    assert summarize(record.actions) == [("temporal", kind) for kind in ("pause", "resume", "approve")]

    run_id = client.run(flow).id
    call_temporal(lambda temporal: temporal.get_workflow_handle(run_id).cancel())
    assert summarize(client.wait(run_id, through_requests=True).actions) == [("temporal", "cancel")]


def test_skip_and_background_retry_record_their_token(api_server, sign_in, add_flow, client):
    add_flow("failing", FAILING_FLOW)
    operator = sign_in("operator")
    run_id = api_server.run("failing", on_error="pause")["id"]
    retry_id = operator.post("/api/retries", json={"flow": "failing"}).json()["id"]
    wait_until(lambda: operator.get(f"/api/retries/{retry_id}").json()["status"] != "running")
    assert_rejected(operator.post(f"/api/runs/{run_id}/skip", json={"node": "missing"}), 404)
    operator.post(f"/api/runs/{run_id}/skip?wait=true", json={"node": "check", "output": {"text": "x"}})
    actions = client.show(run_id).actions
    assert summarize(actions) == [(f"token:{operator.token_name}", kind) for kind in ("resume", "skip")]
    assert (actions[1].target, actions[1].details["output"]["text"]) == ("check", "x")


def test_batch_record_lists_actions_on_batch_and_rows_until_pruned(client, write_flow):
    flow = write_flow(ASK_FLOW, "audited.yaml")
    batch = client.batch(flow, [{}, {}])
    assert client.batch(flow, [{}, {}], id=batch.id).actions == []
    client.approve(client.batch_rows(batch.id)[0].run)
    client.pause_batch(batch.id)
    client.resume_batch(batch.id, max_tokens=1000)
    client.cancel_batch(batch.id)
    with pytest.raises(perdure.Conflict):
        client.pause_batch(batch.id)
    client.resume_batch(batch.id, retry_failed=True)
    actions = client.cancel_batch(batch.id).actions
    assert summarize(actions) == [(USER, kind) for kind in ("approve", "pause", "resume", "cancel", "retry", "cancel")]
    assert actions[2].details == {"max_tokens": 1000}
    client.prune(older_than=timedelta(0), flow="audited")
    assert client.actions(flow="audited") == []


def test_prompt_versions_and_edits_name_their_actors(sign_in, add_flow, client):
    path = add_flow("audited-prompt", "nodes: {say: {type: llm, model: lab, prompt: original}}")
    editor = sign_in("editor")
    actor = f"token:{editor.token_name}"
    editor.put("/api/prompts/flows/audited-prompt/say", json={"text": "changed"}).raise_for_status()
    assert_rejected(editor.put("/api/prompts/flows/audited-prompt/say", json={"text": " "}), 400)
    client.restore_prompt(path, "say", 1)
    assert [version.actor for version in client.prompt_versions(path, "say")] == [None, actor]
    actions = client.actions(flow="audited-prompt")
    assert summarize(actions) == [(USER, "edit_prompt"), (actor, "edit_prompt")]
    assert (actions[0].target, actions[0].details) == ("say.prompt", {"restored_version": 1})


def test_long_detail_is_truncated(client, write_flow):
    record = client.approve(client.run(write_flow(ASK_FLOW)).id, comment="x" * 100_000)
    assert len(record.actions[0].details["comment"]) == 2000
    assert len(record.nodes["review"].output["comment"]) == 100_000


def test_listing_pages_and_omits_other_directories(api_server, sign_in, client, write_flow):
    operator = sign_in("operator")
    run_ids = [api_server.run("ask")["id"] for _ in range(3)]
    for run_id in run_ids:
        operator.post(f"/api/runs/{run_id}/cancel").raise_for_status()
    query = {"actor": f"token:{operator.token_name}", "since": "1h", "limit": 2}
    first_page = operator.get("/api/actions", params=query).json()
    last_page = operator.get("/api/actions", params={**query, "before": first_page["next"]}).json()
    assert [action["run"] for action in first_page["actions"] + last_page["actions"]] == run_ids[::-1]
    assert last_page["next"] is None
    (foreign_action,) = client.cancel(client.run(write_flow(ASK_FLOW, "ask.yaml")).id).actions
    assert foreign_action.run not in operator.get("/api/actions").text
    assert_rejected(operator.get("/api/actions", params={"before": foreign_action.id}), 404)


def test_postgres_stores_tokens_and_actions(postgres, shared_home, write_flow):
    with perdure.Client(home=shared_home, database_url=postgres.create_database()) as client:
        client.create_token("ci", "viewer", flows=["flow"])
        assert [token.flows for token in client.tokens()] == [["flow"]]
        assert client.approve(client.run(write_flow(ASK_FLOW)).id).outputs == {"actor": USER}
        client.revoke_token("ci")
        newest_action, *older_actions = client.actions()
        assert client.actions(before=newest_action.id) == older_actions
        assert [action.kind for action in older_actions] == ["approve", "create_token"]
