"""Checks of docker-compose.yml that need no Docker engine."""

import json
import os
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

from perdure_activities.runtime.environment import Environment
from perdure_worker.embedded import temporal_server
from perdure_worker.embedded.conda_installer import ensure_program

ROOT = Path(__file__).parents[2]


def test_compose_file_exposes_no_ports_or_secrets(monkeypatch):
    compose = ensure_program("docker-compose", package="docker-compose", version="5.5.1")
    secrets = {"POSTGRES_PASSWORD": "zanzibar1", "PERDURE_TOKEN": "zanzibar2"}
    command = [compose, "--env-file", os.devnull, "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=secrets))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all(os.path.exists(mount["source"]) for mount in mounts if mount["type"] == "bind")
    assert b"POSTGRES_PASSWORD" in subprocess.run(command, cwd=ROOT, env={}, capture_output=True).stderr
    for name, value in (services["worker"]["environment"] | services["serve"]["environment"]).items():
        monkeypatch.setenv(name, value)
    assert "zanzibar" not in "".join(Environment().get_tool_variables().values())  # As a tool's commands see them.


def test_compose_temporal_matches_embedded_server():
    yaml = YAML(typ="safe")
    expected_config = {key: [{"value": value}] for key, value in temporal_server.DYNAMIC_CONFIG.items()}
    del expected_config["frontend.httpAllowedHosts"]  # That port is not published.
    del expected_config["system.forceSearchAttributesCacheRefreshOnRead"]  # Only the dev server enables it.
    assert yaml.load(ROOT / "deploy/temporal.yaml") == expected_config
    image = yaml.load(ROOT / "docker-compose.yml")["services"]["temporal"]["image"]
    assert image.startswith("temporalio/server:{}.{}.".format(*max(temporal_server.CLI_RELEASES)))


def test_namespace_script_is_idempotent(shared_home, tmp_path):
    temporal = ensure_program(
        "temporal", package="temporalio-cli", version=temporal_server.CLI_RELEASES[max(temporal_server.CLI_RELEASES)]
    )
    script = (ROOT / "deploy/temporal-namespace.sh").read_text()
    script = script.replace("--namespace default", "--namespace compose")
    env = {
        "PATH": f"{temporal.parent}:{os.defpath}",
        "HOME": str(tmp_path),
        "TEMPORAL_ADDRESS": temporal_server.ensure_running(shared_home).address,
    }
    for _ in range(2):
        subprocess.run(["sh", "-c", script], env=env, check=True)
    list_command = [temporal, "operator", "search-attribute", "list", "--namespace=compose"]
    assert temporal_server.FLOW_ATTRIBUTE in subprocess.check_output(list_command, env=env, text=True)
