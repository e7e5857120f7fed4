import re
import shutil
import sys

from support.api_server import ApiServer
from support.commands import Command

# Checks that assume the schema is complete are omitted, because it does not include a flow's inputs and rules.
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "ignored_auth",
]
# Existing names and ids let the requests get past the routes' 404 checks.
SCHEMATHESIS_CONFIG = """
    [[operations]]
    include-path-regex = "^/api/(runs|batches|threads)$"
    parameters = { "body.flow" = "bot" }
    [[operations]]
    include-path = "/v1/chat/completions"
    parameters = { "body.model" = "bot" }
    [[operations]]
    include-path-regex = "^/api/(runs|threads)/"
    parameters = { "path.id" = "fuzzed" }
    [[operations]]
    include-path-regex = "^/api/batches/"
    parameters = { "path.id" = "fuzzed-rows" }
    [[operations]]
    include-path-regex = "^/api/prompts/flows/"
    parameters = { "path.flow" = "echo", "path.name" = "say.prompt" }
"""


def rewrite_or_echo(request):
    """Return a valid rewrite. A failed one correctly returns 503, which schemathesis would report as a crash."""
    if original := re.match(r"<prompt>\n(.*)\n</prompt>", request.prompt, re.S):
        return {"prompt": f"Please: {original[1]}", "notes": "Politer."}
    return request.prompt


def test_schemathesis_finds_no_failure(api_server, model_server, tmp_path, monkeypatch):
    monkeypatch.setattr(model_server, "respond", rewrite_or_echo)
    # Some routes write prompts, so this works on a copy.
    with ApiServer(shutil.copytree(api_server.directory, tmp_path / "flows")) as fuzzed_server:
        fuzzed_server.run("bot", {"message": "hi"}, id="fuzzed", thread="fuzzed")
        rows = {"flow": "echo", "rows": [{"text": "a"}], "id": "fuzzed-rows"}
        fuzzed_server.http.post("/api/batches?wait=true", json=rows).raise_for_status()
        (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
        options = ["--phases=fuzzing", "--max-examples=10", "--generation-deterministic", "--checks", ",".join(CHECKS)]
        program = [sys.executable, "-m", "schemathesis.cli", "run", f"{fuzzed_server.url}/openapi.json"]
        result = Command(
            "-H", f"Authorization: Bearer {fuzzed_server.token}", *options, program=program, cwd=tmp_path
        ).wait(280)
        assert result.status == 0, result.stdout + result.stderr
        assert "Traceback" not in fuzzed_server.output
