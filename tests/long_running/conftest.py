import pytest

import perdure
from perdure_worker.embedded import temporal_server


@pytest.fixture(scope="session")
def short_home(tmp_path_factory):
    """Yield a data directory whose server suggests continue-as-new after 40 events instead of 4,096."""
    home = tmp_path_factory.mktemp("short")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(temporal_server.DYNAMIC_CONFIG, "limit.historyCount.suggestContinueAsNew", 40)
        # By default, each history lasts at least a second.
        patch.setitem(temporal_server.DYNAMIC_CONFIG, "history.workflowIdReuseMinimalInterval", "0s")
        temporal_server.ensure_running(home)
    yield home
    temporal_server.stop_server(home, force=True)


@pytest.fixture(autouse=True)
def _set_default_home(short_home, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(short_home))


@pytest.fixture
def client(short_home):
    with perdure.Client(home=short_home) as client:
        yield client
