import asyncio

from sqlalchemy import delete, select

from perdure.web import scope
from perdure.web.catalog import FlowCatalog
from perdure.web.context import open_server_context
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.contracts.payloads import RunInfo
from perdure_store.schema import runs, served_snapshots, snapshots
from perdure_worker.settings import Settings


async def store_run(context, flow_path, run_id, **columns):
    """Store a run as a server of the same directory would have left it at a crash."""
    store = context.components.store
    program = compile_flow(flow_path).program
    await store.snapshots.save(program.digest, program.snapshot)
    insert = store.runs.build_insert_write(
        RunInfo(id=run_id, snapshot=program.digest),
        {},
        flow=program.flow.name,
        workflow=run_id,
        queue=context.queue_prefix + "old",
        host="old",
        **columns,
    )
    await store.runs.create(insert, [])


def test_list_runs_parses_each_snapshot_once_with_bounded_cache(tmp_path, write_flow, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(scope, "_MAX_CACHED_ORIGINS", 2)

    async def check_listings():
        async with open_server_context(Settings(), FlowCatalog(tmp_path)) as context:
            client = context.client
            store = context.components.store

            async def add_version(version):
                flow_path = write_flow(f"nodes: {{a: {{type: set, value: {version}}}}}")
                await store_run(context, flow_path, f"run-{version}", finished=1)

            for version in range(10):
                await add_version(version)
            assert len(await client.runs()) == 10
            assert len(context.scope._origins) == 2
            with monkeypatch.context() as patch:
                patch.setattr(store.snapshots, "load", None)
                assert len(await client.runs()) == 10
            await store.database.write([(delete(runs), {}), (delete(snapshots), {})])
            await add_version(10)
            assert [run.id for run in await client.runs()] == ["run-10"]
            assert len(await store.database.fetch_all(select(served_snapshots))) == 1
            (tmp_path / "flow.yaml").unlink()
            assert await client.runs() == []

    asyncio.run(check_listings())
