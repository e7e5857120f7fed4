import csv
import json
import threading

from support.api_server import assert_rejected
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server


def start_table_batch(http, flow, name, content, **fields):
    table = http.post("/api/files", params={"name": name}, content=content).json()
    return http.post("/api/batches?wait=true", json={"flow": flow, "table": table, **fields})


def test_batch_table_run_retry_and_download(http, model_server):
    model_server.script("A", ScriptedResponse(status=400), "=1+1")
    batch = start_table_batch(http, "echo", "rows.CSV", "text\na\nb\nc\n", concurrency=1).json()
    assert (batch["status"], batch["completed"], batch["failed"]) == ("failed", 2, 1)
    assert batch["id"] in [listed_batch["id"] for listed_batch in http.get("/api/batches").json()]
    batch_path = f"/api/batches/{batch['id']}"
    (failed_row,) = http.get(f"{batch_path}/rows?status=failed").json()["rows"]
    assert http.get(f"/api/runs/{failed_row['run']}").json()["inputs"]["text"] == "b"
    assert http.get(f"{batch_path}/rows?limit=2").json()["next"] == 2

    assert http.post(f"{batch_path}/retry?wait=true").json()["completed"] == 3
    assert model_server.prompts == ["a", "b", "c", "b"]
    rows = list(csv.reader(http.get(f"{batch_path}/results").content.decode("utf-8-sig").splitlines()))
    assert [row[:2] for row in rows[1:3]] == [["a", "A"], ["b", "b"]]
    assert not rows[3][1].startswith("=")
    assert http.get(f"{batch_path}/results?format=xlsx").content.startswith(b"PK")


def test_cancel_batch_cancels_all_rows(http, model_server):
    model_server.script(ScriptedResponse("never", resume_event=threading.Event()))
    batch = http.post("/api/batches", json={"flow": "echo", "rows": [{"text": "a"}] * 3, "concurrency": 1}).json()
    wait_until(lambda: model_server.requests)
    assert http.post(f"/api/batches/{batch['id']}/cancel?wait=true").json()["cancelled"] == 3


def test_invalid_table_error_uses_upload_name(http):
    response = start_table_batch(http, "echo", "rows.csv", "txet\na\n")
    assert "rows.csv:1: no column for the input 'text'" in assert_rejected(response, 422, "table")
    response = start_table_batch(http, "echo", "rows.pdf", "text\na\n")
    assert "rows.pdf: a table's file name must end" in assert_rejected(response, 422, "table")
    assert_rejected(start_table_batch(http, "echo", "rows.xlsx", "not a workbook"), 422, "table")
    assert_rejected(http.post("/api/batches", json={"flow": "echo"}), 422, "table")


def test_table_cell_reads_no_path_or_url(http, model_server, tmp_path):
    secret_file = tmp_path / "secret.txt"
    secret_file.write_text("secret")
    data_url = "data:text/plain,uploaded"
    with run_web_server() as web_server:
        url_history = f'[{{""role"": ""user"", ""content"": [{{""type"": ""url"", ""url"": ""{web_server.url}""}}]}}]'
        lines = [f"{secret_file},", f"{tmp_path / 'absent.txt'},", f"{web_server.url},"]
        lines += [f'"{data_url}","{url_history}"', f'"{data_url}",']
        table = "paper,history\n" + "".join(f"{line}\n" for line in lines)
        batch = start_table_batch(http, "read", "rows.csv", table).json()
    rows = http.get(f"/api/batches/{batch['id']}/rows").json()["rows"]
    assert [row["run"] is None for row in rows] == [True] * 4 + [False]
    assert rows[0]["error"] == rows[1]["error"], "the error reveals which paths exist"
    assert "uploaded" in rows[4]["outputs"]["text"]
    assert (web_server.requests, len(model_server.requests)) == ([], 1)


def test_file_value_in_cell_ignores_url(http, add_flow):
    add_flow(
        "nested.yaml",
        """
        inputs: {mail: {type: object, properties: {scan: {type: file}}}}
        nodes: {say: {type: llm, model: lab, prompt: Read, attachments: "{{ inputs.mail.scan }}"}}
        outputs: {text: "{{ say.text }}"}
        """,
    )
    file = http.post("/api/files?name=scan.txt", content="uploaded").json()
    with run_web_server() as web_server:
        table = json.dumps({"mail": {"scan": {**file, "url": f"{web_server.url}/scan.txt"}}})
        batch = start_table_batch(http, "nested", "rows.jsonl", table).json()
    (row,) = http.get(f"/api/batches/{batch['id']}/rows").json()["rows"]
    assert web_server.requests == []
    assert row["error"] is None
    assert "uploaded" in row["outputs"]["text"]
