import base64
import re
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from perdure.web.middleware import MAX_JSON_BYTES
from support.api_server import assert_rejected
from support.flows import write_flow_file
from support.web_server import run_web_server


def list_operations(http):
    """Return the method and path of each operation that needs a token."""
    paths = http.get("/openapi.json").json()["paths"]
    return [
        (method, path) for path, methods in paths.items() for method in methods if methods[method].get("security") != []
    ]


def test_every_operation_requires_token(api_server, http):
    invalid_headers = [
        "",
        "Bearer",
        "Bearer x",
        f"Bearer {api_server.token}x",
        f"Basic {api_server.token}",
        api_server.token,
        "Bearer é",
    ]
    with httpx.Client(base_url=api_server.url) as anonymous_client:
        for method, path in list_operations(http):
            response = anonymous_client.request(method, re.sub(r"{\w+}", "x", path))
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), path
        for header in invalid_headers:
            assert_rejected(anonymous_client.get("/api/flows", headers={"authorization": header.encode()}), 401)
        assert_rejected(anonymous_client.get("/api/flows", params={"token": api_server.token}), 401)


def test_static_pages_are_public_with_strict_csp(api_server):
    for path in ("/", "/docs/", "/docs/start.js", "/docs/swagger/swagger-ui-bundle.js"):
        response = httpx.get(api_server.url + path)
        policy = response.headers["content-security-policy"]
        assert response.status_code == 200
        assert "default-src 'none'" in policy
        assert not re.search(r"http|\*|unsafe", policy)
        assert api_server.token not in response.text


def test_stored_token_file_is_private(api_server, shared_home):
    (file,) = (path for path in (shared_home / "tokens").iterdir() if path.read_text() == api_server.token)
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0


def test_oversized_content_length_rejected_unread(api_server):
    address = urlsplit(api_server.url)
    request_head = (
        f"POST /api/files HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {api_server.token}\r\ncontent-length: {10**9}"
    )
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(f"{request_head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_oversized_chunked_body_rejected(http):
    chunks = (b" " * 1_000_000 for _ in range(MAX_JSON_BYTES // 1_000_000 + 1))
    assert "32,000,000 bytes" in assert_rejected(http.post("/api/runs", content=chunks), 413, "body")


@pytest.mark.parametrize("value", [b"NaN", b"1e999", b'"\xff"', b"[" * 5000 + b"]" * 5000, b"{", b"9" * 5000])
def test_invalid_json_value_rejected(http, value):
    response = http.post("/api/runs", content=b'{"flow": "echo", "inputs": {"text": "a", "extra": %b}}' % value)
    assert (response.status_code, response.json()["error"]["param"]) in ((400, "body"), (422, "inputs.extra"))


def test_json_accepted_with_bom_and_form_content_type(http):
    body = '\ufeff{"flow": "echo", "inputs": {"text": "é"}}'.encode()
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert http.post("/api/runs?wait=true", content=body, headers=headers).json()["outputs"] == {"text": "é"}


def test_malformed_path_id_returns_client_error(http):
    parameterized_operations = [(method, path) for method, path in list_operations(http) if "{" in path]
    for method, path in parameterized_operations:
        for malformed_id in ("%00", "%ED%A0%80", "%0A", "%25", "x" * 5000):
            response = http.request(method, re.sub(r"{\w+}", malformed_id, path))
            assert response.status_code in (404, 422), (path, malformed_id[:10])


def test_upload_usable_as_input_and_served_as_attachment(api_server, http):
    page = b"<script>alert(1)</script>"
    file = http.post("/api/files", params={"name": "C:\\docs\\é.html"}, content=page).json()
    assert (file["name"], file["media_type"], file["size"]) == ("é.html", "text/html", len(page))
    assert page.decode() in api_server.run("read", {"paper": file})["outputs"]["text"]
    response = http.get(f"/api/files/{file['sha256']}", params={"name": 'a"\r\nx: y.html'})
    assert response.content == page
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%0D%0Ax%3A%20y.html"
    assert response.headers["x-content-type-options"] == "nosniff"
    assert_rejected(http.get(f"/api/files/{'0' * 64}"), 404)
    assert_rejected(http.post("/api/files", files={"file": page}), 422, "body")


def test_file_input_reads_no_path_or_url(api_server, http, model_server, tmp_path):
    secret_file = tmp_path / "secret.txt"
    secret_file.write_text("secret")
    data_url = f"data:text/plain;base64,{base64.b64encode(b'uploaded').decode()}"
    first_run = api_server.run("read", {"paper": data_url})
    file = first_run["inputs"]["paper"]
    assert "uploaded" in first_run["outputs"]["text"]
    with run_web_server() as web_server:
        invalid_files = [
            str(secret_file),
            secret_file.as_uri(),
            "echo.yaml",
            web_server.url,
            {"path": str(secret_file)},
            {"url": web_server.url},
        ]
        invalid_files += [{**file, "url": web_server.url}, {**file, "sha256": "0" * 64}, {**file, "sha256": "\0"}]
        url_history = [{"role": "user", "content": [{"type": "url", "url": web_server.url}]}]
        for inputs in [*({"paper": paper} for paper in invalid_files), {"paper": file, "history": url_history}]:
            start_response = http.post("/api/runs", json={"flow": "read", "inputs": inputs})
            rerun_response = http.post(f"/api/runs/{first_run['id']}/rerun", json={"inputs": inputs})
            for response in (start_response, rerun_response):
                assert response.status_code == 422, inputs
                assert response.json()["error"]["param"].startswith(f"inputs.{list(inputs)[-1]}")
            batch = http.post("/api/batches?wait=true", json={"flow": "read", "rows": [inputs]})
            assert batch.status_code == 422 or batch.json()["failed"] == 1
    assert (web_server.requests, len(model_server.requests)) == ([], 1)


def test_other_directories_executions_are_hidden(api_server, http, model_server, client, tmp_path):
    """The other directory's flows have the same names and file names as served flows."""
    other_flow = write_flow_file(tmp_path / "ask.yaml", (api_server.directory / "ask.yaml").read_text(), model_server)
    waiting_run = client.run(other_flow, id="foreign")
    client.run(
        write_flow_file(tmp_path / "bot.yaml", (api_server.directory / "bot.yaml").read_text(), model_server),
        {"message": "hush"},
        thread="foreign",
    )
    client.start_batch(other_flow, [{}], id="foreign-batch")
    for method, path in list_operations(http):
        if "{id}" in path:
            url = path.replace("{id}", "foreign-batch" if "batches" in path else "foreign")
            query = {"node": "draft"} if path.endswith(("/step", "/calls")) else {}
            body = {"node": "say"} if url.endswith(("/skip", "/signal")) else None
            assert_rejected(http.request(method, url, params=query, json=body), 404)
    for listing in ("runs", "runs?thread=foreign", "runs?batch=foreign-batch", "requests", "threads", "batches"):
        assert "foreign" not in http.get(f"/api/{listing}").text
    assert_rejected(http.post("/api/runs", json={"flow": "ask", "id": "foreign"}), 409)
    assert_rejected(http.post("/api/batches", json={"flow": "ask", "rows": [{}], "id": "foreign-batch"}), 409)
    assert_rejected(http.post("/api/runs", json={"flow": "bot", "inputs": {"message": "a"}, "thread": "foreign"}), 409)
    chat_body = {"model": "bot", "messages": [{"role": "user", "content": "a"}]}
    for field in ("id", "thread"):
        assert_rejected(http.post("/v1/chat/completions", json={**chat_body, field: "foreign"}), 409)
    assert client.show("foreign").requests == waiting_run.requests
    client.cancel("foreign")
    client.cancel_batch("foreign-batch")


def test_external_run_visible_until_flow_file_deleted(http, client, add_flow):
    flow = add_flow("shared.yaml", "nodes: {a: {type: set, value: 1}}")
    run_id = client.run(flow).id
    assert http.get(f"/api/runs/{run_id}").status_code == 200
    flow.unlink()
    assert_rejected(http.post(f"/api/runs/{run_id}/rerun"), 404)
