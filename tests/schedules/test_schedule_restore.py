"""A schedule in an encrypted store, through `prune`, `backup` and `restore`."""

from datetime import timedelta

import perdure
from perdure_worker.embedded import temporal_server
from support.api_server import ApiServer
from support.flows import wait_until

FLOW = """
    inputs: {queue: {type: string}}
    triggers: {poll: {interval: 1, inputs: {queue: confidential-queue}}}
    nodes: {count: {type: set, value: "{{ run.previous.count | default(0) + 1 }}"}}
    outputs: {count: "{{ count.value }}"}
"""


def wait_for_count(client, minimum_count):
    """Return the outputs of the completed runs, oldest first, once the last has at least `minimum_count`."""

    def list_counts():
        counts = sorted(client.show(run.id).outputs["count"] for run in client.runs(status="completed", limit=1000))
        return counts if counts and counts[-1] >= minimum_count else None

    return wait_until(list_counts)


def test_encrypted_schedule_pruned_and_restored_keeps_pause_and_previous(
    tmp_path, write_flow, isolated_home, monkeypatch
):
    monkeypatch.setenv("PERDURE_HOME", str(isolated_home))
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", "5e" * 32)
    directory = write_flow(FLOW, "flows/counter.yaml").parent
    with ApiServer(directory), perdure.Client() as client:
        wait_for_count(client, 2)
        client.pause_schedule("poll", reason="confidential-reason")
    with perdure.Client() as client:
        last_count = wait_for_count(client, 2)[-1]
        client.prune(older_than=timedelta(0))
        assert wait_for_count(client, 2) == [last_count]
        client.backup(tmp_path / "backup.zip")
    temporal_server.stop_server(isolated_home, force=True)
    assert not any(b"confidential" in file.read_bytes() for file in isolated_home.rglob("*.db*"))
    isolated_home.rename(tmp_path / "old-home")

    with perdure.Client() as client:
        client.restore(tmp_path / "backup.zip")
        with ApiServer(directory):
            assert client.schedule("poll").pause_reason == "confidential-reason"
            client.resume_schedule("poll")
            counts = wait_for_count(client, last_count + 2)
    assert counts == list(range(last_count, counts[-1] + 1))
