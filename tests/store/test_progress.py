import pytest

from perdure_store.repositories.journal import CallState
from support.stores import run_with_store


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_progress_of_many_runs_aggregated_by_statuses(tmp_path, request, dialect):
    url = request.getfixturevalue("postgres").create_database() if dialect == "postgresql" else None
    run_ids = [f"run-{index}" for index in range(50)]

    async def test(store):
        journal = store.journal
        writes = [journal.build_node_write(run_id, "each[0].a", "set", "completed", rank=1) for run_id in run_ids]
        writes += [
            journal.build_node_write("other", "b", "set", "completed", rank=1),
            journal.build_node_write("run-0", "b", "set", "skipped", rank=1, error={"type": "template"}),
            journal.build_node_write("run-0", "agent", "llm", "waiting", rank=1),
            journal.build_call_write(CallState("run-0", "agent", "agent", 1, result={"done": {"control": {}}})),
            journal.build_call_write(CallState("run-0", "agent#1", "agent", 2, result={"failed": {}})),
            store.approval_requests.build_insert_write("run-0", "id", "agent", {"kind": "budget"}),
        ]
        await store.database.write(writes)
        progress = store.progress
        assert sorted([statuses async for statuses in progress.iter_node_statuses(run_ids)], key=len) == [
            {"each[0].a": "completed"},
            {"each[0].a": "completed", "b": "replaced", "agent": "waiting"},
        ]
        assert [key async for _, _, key, _ in progress.iter_turn_results(run_ids)] == ["agent"]
        assert [row async for row in progress.iter_open_node_requests(run_ids)] == [("agent", {"kind": "budget"})]
        assert await progress.list_uncertain_paths(run_ids) == set()

    run_with_store(tmp_path, test, url)
