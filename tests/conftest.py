import gc
import os
import signal
from contextlib import closing

import pytest

import perdure
from perdure_worker.embedded import temporal_server
from perdure_worker.local_model import ollama_server
from support import commands
from support.cluster import Cluster
from support.fork_server import ForkServer
from support.local_model import limit_inference_threads
from support.model_server import ModelServer
from support.postgres import PostgresServer
from support.temporal_launcher import write_launcher

# No test may reach a real provider or the developer's own cluster.
for name in list(os.environ):
    if name.startswith(("PERDURE_", "TEMPORAL_")) or name.endswith(("_API_KEY", "_BASE_URL")):
        del os.environ[name]
os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull

# A background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

limit_inference_threads()

# These run first, so that no process is left with one of them while the others are idle.
SLOW_FILES = {
    "tests/cli/test_run.py",
    "tests/cluster/test_benchmarks.py",
    "tests/docs/test_examples.py",
    "tests/durability/test_installation.py",
    "tests/durability/test_kills.py",
    "tests/runtime/test_local_model.py",
    "tests/schedules/test_schedule_chaos.py",
    "tests/simulation/test_simulation.py",
    "tests/waits/test_restarts.py",
    "tests/web/test_openapi.py",
    "tests/web/test_serve_command.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid.partition("::")[0] not in SLOW_FILES)


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would otherwise scan a million objects."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _use_temporal_launcher(tmp_path_factory):
    """Put the launcher on PATH, and yield the previous PATH."""
    directory = tmp_path_factory.mktemp("launcher")
    write_launcher(directory)
    original_path = os.environ["PATH"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
        yield original_path


@pytest.fixture
def no_temporal_launcher(_use_temporal_launcher, monkeypatch):
    """Make Perdure find and start Temporal as it does for a user."""
    monkeypatch.setenv("PATH", _use_temporal_launcher)


@pytest.fixture(scope="session", autouse=True)
def _use_fork_server():
    with closing(ForkServer()) as commands.fork_server:
        yield


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """Yield a data directory whose Temporal server is shared by all the tests that do not kill it."""
    home = tmp_path_factory.mktemp("home")
    yield home
    temporal_server.stop_server(home, force=True)
    ollama_server.stop_server(home)


@pytest.fixture(autouse=True)
def _set_default_home(shared_home, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(shared_home))


@pytest.fixture(scope="session")
def client(shared_home):
    with perdure.Client(home=shared_home) as client:
        yield client


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def write_flow(tmp_path, model):
    """Return a function that writes a flow file, in which `model: lab` refers to the scripted server."""
    from support.flows import write_flow_file

    return lambda text, name="flow.yaml": write_flow_file(tmp_path / name, text, model)


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def cluster(tmp_path, postgres, shared_home):
    """Yield a cluster that has no workers."""
    server = temporal_server.ensure_running(shared_home)
    with Cluster(tmp_path, postgres.create_database(), server.address) as cluster:
        yield cluster


@pytest.fixture
def isolated_home(tmp_path):
    """Yield a data directory with its own Temporal server."""
    yield tmp_path / "isolated"
    temporal_server.stop_server(tmp_path / "isolated", force=True)
