"""Records the fixtures of a release: a store, its histories and their records. Run it once for each format version.

cd tests && python -m compatibility.record compatibility/v4
"""

import asyncio
import json
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from temporalio.client import Client as TemporalClient

import perdure
from perdure_worker.embedded import temporal_server
from support.api_server import ApiServer
from support.flows import wait_until, write_flow_file
from support.model_server import ModelServer, ScriptedResponse
from support.web_server import run_web_server

FLOWS = {
    "routes": """
        inputs: {text: {type: string}}
        nodes:
          ask: {type: llm, model: lab, prompt: "{{ inputs.text }}", history: use, retry_interval: 0}
          route: {type: branch, source: "{{ ask.text }}", cases: {long: {op: contains, value: long}}}
          either: {type: set, when: route.long, value: 1}
          or_else: {type: set, when: route.otherwise, value: 2}
          joined: {type: merge, contexts: ["{{ ask.context }}"], data: ["{{ either.value }}", "{{ or_else.value }}"]}
        outputs: {reply: "{{ joined.reply }}", data: "{{ joined.data }}"}
    """,
    "bodies": """
        nodes:
          each:
            type: map
            over: [1, 2, 3]
            concurrency: 2
            nodes: {inner: {type: flow, file: routes.yaml, inputs: {text: "item {{ item }}"}}}
            outputs: {reply: "{{ inner.reply }}"}
          count:
            type: loop
            state: {n: 0}
            until: state.n == 2
            nodes: {nap: {type: sleep, seconds: 0.01}}
            outputs: {n: "{{ state.n + 1 }}"}
          slip: {type: shell, script: exit 1, on_error: {run: mend}}
          mend: {type: set, value: "{{ slip.error.type }}"}
        outputs: {each: "{{ each.results }}", n: "{{ count.state.n }}", mend: "{{ mend.value }}"}
    """,
    "agent": """
        tools:
          charge:
            description: Charges.
            parameters: {type: object}
            approve: true
            run: {type: shell, command: [echo, charged], undo: {type: shell, command: [echo, refunded]}}
        nodes:
          agent: {type: llm, model: lab, prompt: pay, tools: [charge]}
          review: {type: approval, after: [agent], message: Keep it?}
    """,
    "recovery": """
        on_error: pause
        nodes:
          each:
            type: map
            over: [0, 1, 2, 3]
            concurrency: 1
            max_failures: 1
            timeout: 3600
            nodes:
              ask: {type: llm, model: lab, prompt: "item {{ item }}", retry_interval: 0.01}
              check: {type: fail, message: odd, after: ask, when: item % 2 == 1}
              review: {type: approval, message: Keep it?, timeout: 3600, after: ask, when: item == 0}
            outputs: {text: "{{ ask.text }}"}
        outputs: {results: "{{ each.results }}", failures: "{{ each.failures }}"}
    """,
}
UNATTENDED_FLOW = """
    inputs: {text: {type: string, default: scheduled}}
    triggers:
      leap_day: {cron: "30 2 29 2 *", timezone: Europe/Berlin, overlap: allow}
      event:
        webhook: {signature: token, secret: {env: HOOK_SECRET}}
        id: "{{ body.id }}"
        inputs: {text: "{{ body.text }}"}
    notifications: [{events: [completed, reminder], url: {env: ALERT_URL}}]
    nodes:
      submit: {type: set, value: "{{ run.callback_urls.done }}"}
      done:
        type: wait
        after: submit
        timeout: 315360000
        reminder_interval: "{{ 1 if inputs.text == 'late' else 0 }}"
    outputs: {data: "{{ done.data }}", previous: "{{ run.previous.data }}", scheduled_at: "{{ run.scheduled_at }}"}
"""
HOOK_SECRET = "the-secret-of-a-fixture"


def run_scenarios(client, flows, model):
    model.script(ScriptedResponse(status=500))
    client.run(flows["routes"], {"text": "short"}, id="retried", thread="talk")
    client.run(flows["routes"], {"text": "long " * 450}, id="large", thread="talk")
    client.rerun("retried", "route", id="rerun")
    client.run(flows["bodies"], id="bodies")
    for run_id, end_run in (("approved", client.approve), ("undone", client.reject), ("cancelled", client.cancel)):
        model.script(ScriptedResponse(tool_calls=[("charge", {})]), "paid")
        client.run(flows["agent"], id=run_id)
        client.approve(run_id)
        end_run(run_id)
    model.script(ScriptedResponse(tool_calls=[("charge", {})]))
    client.run(flows["agent"], id="waiting")
    client.batch(flows["routes"], [{"text": f"row {index}"} for index in range(4)] + [{}], id="batch", concurrency=2)
    client.run(flows["routes"], {"text": "budgeted"}, id="budgeted", max_tokens=100)
    run_recovery_scenarios(client, flows["recovery"], model)
    wait_until(lambda: len(client.runs()) == 13)


def run_recovery_scenarios(client, flow, model):
    edited_flow = flow.with_name("edited.yaml")
    edited_flow.write_text(flow.read_text().replace("item % 2 == 1", "item == 1"))
    model.script("first", ScriptedResponse(status=503), ScriptedResponse(status=401))
    client.run(flow, id="skipped")
    client.resume("skipped")
    client.skip("skipped", "each[3].check")
    client.approve("skipped")
    client.rerun("skipped", "each[2].ask", flow=edited_flow, id="nested-rerun")
    client.run(flow, id="edited")
    client.resume("edited", flow=edited_flow)
    client.pause("edited", "maintenance")
    client.run(flow, id="paused")
    client.batch(flow, [{}, {}], id="paused-rows", concurrency=1)
    client.pause_batch("paused-rows")
    client.resume_batch("paused-rows", flow=edited_flow)


def run_unattended_scenarios(client, home, directory, model):
    write_flow_file(directory / "unattended.yaml", UNATTENDED_FLOW, model)
    with (
        run_web_server() as receiver,
        ApiServer(directory, PERDURE_HOME=home, HOOK_SECRET=HOOK_SECRET, ALERT_URL=receiver.url) as server,
    ):

        def send_webhook(**body):
            headers = {"authorization": f"Bearer {HOOK_SECRET}"}
            server.http.post("/hooks/unattended/event", json=body, headers=headers).raise_for_status()

        def wait_for_run():
            return wait_until(lambda: client.runs(flow="unattended", status="waiting"))[0].id

        def send_callback(run_id):
            server.http.post(client.show(run_id).nodes["submit"].output["value"], json="done").raise_for_status()
            client.wait(run_id, through_requests=True)

        send_webhook(id=1, text="early")
        send_webhook(id=1, text="duplicate")
        send_callback(wait_for_run())
        send_webhook(id=2, text="late")
        wait_until(lambda: any(b"reminder" in request.body for request in receiver.requests))
        send_callback(wait_for_run())
        send_webhook(id=3, text=["not text"])
        asyncio.run(trigger_in_temporal(home))
        wait_for_run()
        client.pause_schedule("unattended/leap_day", reason="maintenance")
        client.create_token("monitor", role="viewer", flows=["unattended"])
        wait_until(lambda: not client.notifications(status="pending"))


async def trigger_in_temporal(home):
    temporal_client = await TemporalClient.connect(temporal_server.ensure_running(home).address)
    (schedule,) = [schedule async for schedule in await temporal_client.list_schedules()]
    await temporal_client.get_schedule_handle(schedule.id).trigger()


def read_all_records(client):
    """Return every record that a user can read, as JSON data."""
    run_ids = [run.id for run in (*client.runs(), *client.runs(batch="batch"))]
    records = {
        "runs": {run_id: client.show(run_id) for run_id in run_ids},
        "steps": {run_id: client.steps(run_id) for run_id in run_ids},
        "events": {run_id: list(client.events(run_id)) for run_id in run_ids},
        "calls": client.calls("retried", "ask"),
        "thread": client.thread("talk"),
        "batch": client.show_batch("batch"),
        "rows": client.batch_rows("batch"),
    }
    if schedules := client.schedules():
        records |= {
            "schedules": [schedule.model_dump(include={"id", "cron", "pause_reason"}) for schedule in schedules],
            "firings": client.schedule_firings(schedules[0].id),
            "deliveries": [client.delivery(delivery.id) for delivery in client.deliveries()],
            "notifications": client.notifications(),
            "tokens": client.tokens(),
            "actions": client.actions(),
        }
    return json.loads(json.dumps(records, default=lambda record: record.model_dump(mode="json", exclude={"advice"})))


async def fetch_histories(address):
    temporal_client = await TemporalClient.connect(address)
    async for history in temporal_client.list_workflows().map_histories():
        yield history.workflow_id, history.to_json_dict()


async def save_histories(address, output_directory):
    histories = {workflow_id: history async for workflow_id, history in fetch_histories(address)}
    text = re.sub(r'"\d+@[^"]*"', '"client"', json.dumps(histories, separators=(",", ":")))
    text = re.sub(r'"stackTrace":"(\\.|[^"\\])*"', '"stackTrace":""', text)  # They contain the recorder's paths.
    (output_directory / "histories.json").write_text(text + "\n")


def main(output_directory):
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as directory, ModelServer() as model:
        home = Path(directory, "home")
        flows = {name: write_flow_file(Path(directory, f"{name}.yaml"), text, model) for name, text in FLOWS.items()}
        try:
            with perdure.Client(home=home) as client:
                run_scenarios(client, flows, model)
                run_unattended_scenarios(client, home, Path(directory, "served"), model)
            asyncio.run(save_histories(temporal_server.ensure_running(home).address, output_directory))
        finally:
            temporal_server.stop_server(home)
        with perdure.Client(home=home) as client:
            (output_directory / "readings.json").write_text(
                json.dumps(read_all_records(client), separators=(",", ":")) + "\n"
            )
        with closing(sqlite3.connect(home / "store.db")) as connection:
            (output_directory / "store.sql").write_text(
                "\n".join(connection.iterdump()).replace(str(home), "HOME") + "\n"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
