"""Protection of secrets from a model's tools: in files, results and environment variables."""

import asyncio
import base64
import html
import json
import sys
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_activities.runtime.environment import Environment
from perdure_activities.secrets.redaction import Redactor
from perdure_activities.tools.access import requires_approval
from perdure_activities.tools.builtin import run_builtin
from perdure_activities.tools.mcp.client import McpServer, call_mcp_tool, close_mcp_sessions
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import StepError, UsageError

SENSITIVE_PATHS = [
    *("prod.env", "PROD.ENV", "deploy/prod.env.bak", ".git/config", ".netrc", ".aws/credentials", ".ssh/id_ed25519"),
    *("src/.npmrc", "keys/id_rsa", "tls/server.key", "config/credentials.json", "secrets.yaml", "secrets/database"),
    *("client_secret_1.json", "terraform.tfstate.backup", "prod.tfvars", "api_key.txt", "secrets.toml~"),
    *("kubeconfig-prod.yaml", "vault_pass.txt", "cookies.txt"),
]
ORDINARY_PATHS = [
    *("notes.txt", "src/secrets.py", "src/tokenizer.json", "docs/credentials.md", "keys/id_rsa.pub"),
    *("app/reset-password/page.tsx", "src/token/token.go", "app/api-keys/route.ts"),
]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / ".hidden-parent" / "work"
    for name in SENSITIVE_PATHS + ORDINARY_PATHS:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("made-up credential\n" if name in SENSITIVE_PATHS else "ordinary\n")
    (root / "deploy/mykey").write_text(f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'madeup' * 9}\nmade-up credential\n")
    (root / "file-link").symlink_to(root / ".aws/credentials")
    (root / "directory-link").symlink_to(root / ".aws")
    (root / ".aws/outward-link").symlink_to(root / ".netrc")
    (root / "hard-link").hardlink_to(root / ".netrc")
    (root / ".rules").symlink_to(root / "notes.txt")
    return root


def run_tool(root, name, tool_env=(), **arguments):
    return asyncio.run(run_builtin(name, arguments, workspace=root, environment=Environment(root), tool_env=tool_env))


def test_hidden_and_credential_files_require_approval(root):
    flow = Flow(name="agent", nodes={}, workspace=str(root))
    aliases = ["deploy/mykey", "file-link", "directory-link/credentials", "hard-link", "src/../.netrc", "./.ssh/"]
    for path in [*SENSITIVE_PATHS, *aliases, str(root / ".netrc")]:
        assert all(requires_approval(flow, name, {"path": path}) for name in ("read", "grep", "list", "glob")), path
    for path in [*ORDINARY_PATHS, ".", "src/../notes.txt", str(root / "notes.txt"), "missing", ".env", "../x", "a\0"]:
        assert not requires_approval(flow, "read", {"path": path}), path


def test_search_enters_only_requested_sensitive_path(root):
    for arguments in ({}, {"glob": ".*"}, {"glob": "*.env"}, {"path": "deploy"}):
        result = run_tool(root, "grep", pattern="made-up", **arguments)
        assert result.startswith("[No line matches.]\n[Skipped as hidden or holding credentials: ")
    assert run_tool(root, "grep", pattern="ordinary").count(":1:ordinary") == len(ORDINARY_PATHS)
    matches, notice = run_tool(root, "grep", pattern="made-up", path=".aws").splitlines()
    assert matches == ".aws/credentials:1:made-up credential" and "outward-link" in notice
    assert "id_ed25519" not in run_tool(root, "glob", pattern="**/*")
    assert run_tool(root, "glob", pattern="*", path=".ssh") == ".ssh/id_ed25519"


def test_generated_env_values_redacted_from_tool_results(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "made-up-override")
    secrets = {"STRIPE": "made-up-4eC39HqLyj", "SHOP_KEY": "made-up-shadowed", "HOOK": "https://a.test/" + "T0k3n" * 5}
    non_secrets = {
        "STAGE": "production",
        "BASE": "https://shop.test/v1",
        "AWS_REGION": "eu-central-1",
        "DATA": "/srv/data",
    }
    variables = {**secrets, **non_secrets, "CACHE": "redis://:made%40up-pass@cache.test/0"}
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    (tmp_path / "notes.txt").write_text(" ".join([*secrets.values(), "made@up-pass", *non_secrets.values()]))
    expected = " ".join([*(f"[secret {name}]" for name in [*secrets, "CACHE"]), *non_secrets.values()])
    assert run_tool(tmp_path, "read", path="notes.txt") == expected
    assert run_tool(tmp_path, "bash", command="cat notes.txt") == expected
    assert run_tool(tmp_path, "grep", pattern="made-up-4") == "[No line matches.]"
    assert Environment(tmp_path).redact([secrets["STRIPE"], "made@up-pass"]) == [secrets["STRIPE"], "[secret CACHE]"]
    with pytest.raises(StepError, match="stands for a redacted value"):
        run_tool(tmp_path, "write", path="notes.txt", content=expected)


def test_ordinary_env_values_not_redacted(tmp_path):
    variables = {
        "COMPANY": "Müller & Söhne",
        "REPOSITORY": "acme/shop-backend",
        "SUPPORT": "help@acme-corp.test",
        "PRODUCT": "ShopBackend v2",
        "START": "2026-01-15",
        "PROJECT_ID": "550e8400-e29b-41d4-a716-446655440000",
        "SORT_KEY": "created_at",
        "API_KEY_HEADER": "X-Api-Key",
        "POSTGRES_PASSWORD": "postgres",
    }
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    text = "\n".join(variables.values())
    (tmp_path / "notes.txt").write_text(text)
    assert run_tool(tmp_path, "read", path="notes.txt") == text


def test_recognizable_token_redacted_under_any_name(monkeypatch):
    secrets = {"STRIPE": "sk_test_" + "madeUp00" * 3, "GH": "ghp_" + "madeUp11" * 4, "PRIMARY_KEY": "madeUp22" * 3}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    assert Environment().redact(secrets) == {name: f"[secret {name}]" for name in secrets}


ENCODERS = [
    str,
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
    lambda text: json.dumps(json.dumps(text, ensure_ascii=False))[3:-3],
    html.escape,
]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text("aZ09 /+=&%\"'<é😀\n", min_size=8, max_size=20).map(lambda text: f"k{text}k"))
def test_secret_redacted_in_each_encoding(secret):
    redactor = Redactor({"KEY": secret})
    for encode in ENCODERS:
        assert redactor.redact({"a": [f"({encode(secret)})"]}) == {"a": ["([secret KEY])"]}
    for prefix in ("", "u:", "abc:"):
        redacted = redactor.redact(base64.b64encode(f"{prefix}{secret}".encode()).decode())
        assert len(redacted.replace("[secret KEY]", "")) <= 10


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("postgres://app:made-up-pw@db/x", "bad password made-up-pw", "bad password [secret DSN]"),
        ("postgres://postgres:postgres@db/x", "postgres://postgres:postgres@b", "postgres://[secret DSN]b"),
        ("Server=db;Password=made-up-pw;", "made-up-pw", "[secret DSN]"),
        ("https://a.test/?v=1&api_key=made-up-pw", "made-up-pw", "[secret DSN]"),
        ("Bearer made-up-pw", "made-up-pw", "[secret DSN]"),
    ],
    ids=["url", "default-url", "connection-string", "query", "header"],
)
def test_embedded_credential_redacted(value, text, expected, monkeypatch):
    monkeypatch.setenv("DSN", value)
    assert Environment().redact(text) == expected


def test_node_outputs_redact_secrets_not_settings(tmp_path):
    secrets = {"DB_PASS": "sunshine", "GITHUB_PAT": "made-up-1", "API_KEY_2": "made-up-2", "TOKEN_USER": "Ab1" * 8}
    non_secrets = {
        "USE_AUTH": "disabled",
        "TOKEN_FILE": "run/token",
        "AUTH_URL": "https://a.test/?v=1",
        "PATTERN": "a-b-c-d-e",
    }
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in (secrets | non_secrets).items()))
    expected = {name: f"[secret {name}]" for name in secrets} | non_secrets
    assert Environment(tmp_path).redact(secrets | non_secrets) == expected


def test_processes_inherit_only_allowed_variables(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("DB_PASS=made-up\nSTAGE=blue\nAPP_A=1\nINNOCENT=made-up\n")
    for name in ("OPENAI_API_KEY_2", "GITHUB_PAT", "REDIS_URL", "SHOP_KEY"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("HTTPS_PROXY", "http://user:made-up@proxy.test")
    monkeypatch.setenv("TZ", "UTC")
    variables = run_tool(tmp_path, "bash", command="env", tool_env=["STAGE", "APP_*"]).splitlines()
    assert {"STAGE=blue", "APP_A=1", "TZ=UTC"} <= set(variables)
    assert not any("made-up" in line or "[secret" in line for line in variables)

    async def start_server():
        script = Path(__file__).parents[1] / "support" / "raw_mcp_server.py"
        command = ["sh", "-c", 'env > variables; exec "$@"', "sh", sys.executable, str(script)]
        try:
            await call_mcp_tool(McpServer("raw", command=command, cwd=tmp_path, env={"DECLARED": "1"}), "release", {})
        finally:
            await close_mcp_sessions()

    asyncio.run(start_server())
    server_variables = (tmp_path / "variables").read_text()
    assert "DECLARED=1" in server_variables and "made-up" not in server_variables


ENV_TEXT = '# café\nexport FIRST=one\nSECOND="two\nlines"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_env_file_accepts_bom_and_any_line_ending(tmp_path, encoding, newline):
    (tmp_path / ".env").write_text("ZERO=0\n" + ENV_TEXT, encoding=encoding, newline=newline)
    assert [*map(Environment(tmp_path).get, ("ZERO", "FIRST", "SECOND"))] == ["0", "one", "two\nlines"]


@pytest.mark.parametrize(
    ("encoding", "expected"), [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("cp1252", "line 1 .*Windows-1252")]
)
def test_non_utf8_env_file_raises_usage_error(tmp_path, encoding, expected):
    (tmp_path / ".env").write_text(ENV_TEXT, encoding=encoding)
    with pytest.raises(UsageError, match=rf"{tmp_path}/\.env: .*{expected}"):
        Environment(tmp_path)


def test_directory_named_env_ignored(tmp_path):
    (tmp_path / ".env").mkdir()
    assert Environment(tmp_path).get_variables() == Environment().get_variables()
