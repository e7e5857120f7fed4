"""Rerunning a run that has no request digests, as those of earlier releases do not."""

import sqlite3
from contextlib import closing


def delete_digests(home, run_id):
    with closing(sqlite3.connect(home / "store.db", timeout=60)) as database, database:
        database.execute("UPDATE calls SET request_digest = NULL, fingerprint = NULL WHERE run = ?", [run_id])
        database.execute("DELETE FROM reusable_steps WHERE run = ?", [run_id])


def test_steps_after_undone_step_compared_by_stored_values(
    client, shared_home, write_flow, model, server, script_agent
):
    flow = write_flow("""
        tools: {step: {parameters: {type: object, properties: {name: {type: string}}}, run: {POST /{{ args.name }}}}}
        nodes:
          reserve: {POST /reserve, undo: {POST /release}}
          agent: {type: llm, model: lab, tools: [step], prompt: "go{{ reserve.status }}"}
          serial: {type: set, value: "{{ run.id }}{{ reserve.status }}"}
          each:
            type: map
            over: "{{ [agent.text] }}"
            nodes: {mail: {POST /mail/{{ item }}}, tag: {POST /tag, json: "{{ serial.value }}"}}
          ship: {POST /ship, after: each}
    """)
    script_agent(3)
    server.failing_paths.add("/ship")
    origin = client.run(flow)
    delete_digests(shared_home, origin.id)
    server.failing_paths.clear()
    server.accepted_paths.clear()
    assert client.rerun(origin.id).status == "completed"
    assert (server.accepted_paths, len(model.requests)) == (["/reserve", "/tag", "/ship"], 3)
