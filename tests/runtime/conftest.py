import json

import psutil
import pytest

from perdure_worker.embedded import temporal_server
from perdure_worker.local_model import ollama_server


@pytest.fixture
def isolated_home(tmp_path):
    """Override the shared fixture with a name that would break a URL or a shell command, and also stop Ollama."""
    home = tmp_path / "data ?#%é"
    yield home
    temporal_server.stop_server(home, force=True)
    ollama_server.stop_server(home)


@pytest.fixture
def get_daemon_process(isolated_home):
    return lambda name: psutil.Process(json.loads((isolated_home / name / "daemon.json").read_text())["pid"])
