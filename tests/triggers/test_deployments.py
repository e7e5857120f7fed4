"""Which version of a served flow its triggers run, after edits and on several servers."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from perdure.client.session import Session
from perdure.triggers import deployments
from perdure.triggers.deployments import DeploymentWatcher
from perdure.web.catalog import FlowCatalog
from perdure_store.repositories.deployments import StoredDeployment
from perdure_worker.settings import Settings

FLOW = """\
name: digest
triggers: {nightly: {cron: "0 2 * * *"}}
nodes: {say: {type: set, value: one}}
"""


@pytest.fixture(autouse=True)
def remove_delays(monkeypatch):
    monkeypatch.setattr(deployments, "REMOVAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(deployments, "_MAX_AGE_SECONDS", 0)
    monkeypatch.setattr(deployments, "_MAX_COMPILE_SHARE", 1e9)


@pytest.fixture
def flow_file(tmp_path):
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows/flow.yaml").write_text(FLOW)
    return tmp_path / "flows/flow.yaml"


@asynccontextmanager
async def open_services(tmp_path):
    session = Session(Settings(home=tmp_path / "home"))
    try:
        yield await session.get_activity_services()
    finally:
        await session.close()


async def get_versions(watcher):
    """Refresh, and return each deployed flow's value and error."""
    await watcher.refresh()
    flows = [(item.compiled_flow.program.flow, item.error) for item in await watcher.list_all()]
    return {flow.name: (flow.nodes["say"].value, error) for flow, error in flows}


@pytest.mark.parametrize(
    ("invalid_text", "expected_error"),
    [
        (FLOW.replace("one", "'{{ typo }}'"), "flow.yaml:3: nodes.say.value: unknown name 'typo'"),
        (FLOW.replace("0 2 *", "0 25 *"), "triggers.nightly.cron"),
        (FLOW.replace("triggers", "trigers"), "trigers: unknown key"),
        (FLOW.replace("nodes: {", "nodes: {{"), "flow.yaml:"),
        (FLOW.replace("nodes", "steps"), "has no `nodes`"),
        ("", "has no `nodes`"),
    ],
)
def test_invalid_edit_keeps_last_valid_version(tmp_path, flow_file, caplog, invalid_text, expected_error):
    async def edit_and_restart():
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, None)
            assert await get_versions(watcher) == {"digest": ("one", None)}
            flow_file.write_text(invalid_text)
            value, error = (await get_versions(watcher))["digest"]
            assert (value, expected_error in error) == ("one", True)
            await watcher.refresh()
            assert caplog.text.count("keep running its last valid version") == 1
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, None)
            assert await get_versions(watcher) == {"digest": ("one", error)}
            flow_file.write_text(FLOW.replace("one", "two"))
            assert await get_versions(watcher) == {"digest": ("two", None)}

    asyncio.run(edit_and_restart())


@pytest.mark.parametrize(
    ("edit", "expected_names"),
    [
        (lambda file: file.unlink(), []),
        (lambda file: file.write_text(FLOW.replace("triggers:", "# triggers:")), []),
        (lambda file: file.write_text(FLOW.replace("digest", "summary")), ["summary"]),
        (lambda file: file.rename(file.with_name("renamed.yaml")), ["digest"]),
        (lambda file: file.with_name("copy.yaml").write_text(FLOW), ["digest"]),
        (lambda file: file.parent.rename(file.parent.with_name("unmounted")), ["digest"]),
    ],
)
def test_file_change_updates_deployed_flows(tmp_path, flow_file, edit, expected_names):
    async def apply_edit():
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, None)
            await watcher.refresh()
            edit(flow_file)
            assert list(await get_versions(watcher)) == expected_names

    asyncio.run(apply_edit())


def test_servers_on_one_queue_share_latest_version(tmp_path, flow_file):
    new_file = tmp_path / "release/flow.yaml"
    new_file.parent.mkdir()
    new_file.write_text(FLOW.replace("one", "two"))

    async def serve_both():
        async with open_services(tmp_path) as services:
            old_watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, "queue")
            new_watcher = DeploymentWatcher(FlowCatalog(new_file.parent), services, "queue")
            await old_watcher.refresh()
            changes = []
            old_watcher.subscribe(lambda: changes.append(True))
            for watcher in (new_watcher, old_watcher, new_watcher, old_watcher):
                assert await get_versions(watcher) == {"digest": ("two", None)}
            flow_file.unlink()
            assert await get_versions(old_watcher) == {"digest": ("two", None)}
            assert len(changes) == 1

    asyncio.run(serve_both())


@pytest.mark.parametrize("has_new_triggers", [True, False])
def test_new_release_on_shared_queue_adds_or_removes_triggers(tmp_path, flow_file, has_new_triggers):
    new_file = tmp_path / "release/flow.yaml"
    new_file.parent.mkdir()
    new_file.write_text(FLOW)
    (flow_file if has_new_triggers else new_file).write_text(FLOW.replace("triggers:", "# triggers:"))

    async def serve_both():
        async with open_services(tmp_path) as services:
            watchers = [
                DeploymentWatcher(FlowCatalog(file.parent), services, "queue") for file in (flow_file, new_file)
            ]
            for watcher in [*watchers, *watchers, watchers[0]]:
                await watcher.refresh()
            return (await watchers[0].get("digest")).compiled_flow.program.flow.triggers

    assert bool(asyncio.run(serve_both())) == has_new_triggers


def test_flows_used_concurrently_each_get_edited_python_file(tmp_path, flow_file):
    names = ("first", "second")
    flow_file.unlink()
    for name in names:
        text = FLOW.replace("digest", name).replace("type: set, value: one", "type: python, call: 'steps:run'")
        flow_file.with_stem(name).write_text(text)

    async def get_digests(watcher, source):
        flow_file.with_name("steps.py").write_text(source)
        found = await asyncio.gather(*(watcher.get(name, may_wait=True) for name in names))
        return {deployment.compiled_flow.program.digest for deployment in found}

    async def edit_code():
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, None)
            old_digests = await get_digests(watcher, "def run(): return 1")
            assert old_digests.isdisjoint(await get_digests(watcher, "def run(): return 22"))

    asyncio.run(edit_code())


def test_stored_version_with_missing_plugin_is_logged_and_omitted(tmp_path, flow_file, caplog):
    async def list_versions():
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, "queue")
            snapshot = (await watcher.get("digest")).compiled_flow.program.snapshot
            await services.store.snapshots.save("other", snapshot.replace(b'"set"', b'"uninstalled"'))
            deployment = StoredDeployment("queue", "archive", str(tmp_path), "archive.yaml", "other", 0, None)
            await services.store.deployments.save(deployment)
            return await get_versions(watcher)

    assert asyncio.run(list_versions()) == {"digest": ("one", None)}
    assert "cannot load the triggers of archive" in caplog.text


def test_triggers_removed_by_one_server_are_not_restored_by_another(tmp_path, flow_file):
    async def serve_both():
        async with open_services(tmp_path) as services:
            watchers = [DeploymentWatcher(FlowCatalog(flow_file.parent), services, "queue") for _ in range(2)]
            for watcher in watchers:
                await watcher.refresh()
            flow_file.write_text(FLOW.replace("triggers:", "# triggers:"))
            return [await get_versions(watcher) for watcher in watchers]

    assert asyncio.run(serve_both()) == [{}, {}]


def test_symbolic_link_loop_does_not_block_other_flows(tmp_path, flow_file):
    flow_file.with_name("loop.yaml").symlink_to("loop.yaml")

    async def list_versions():
        async with open_services(tmp_path) as services:
            return await get_versions(DeploymentWatcher(FlowCatalog(flow_file.parent), services, None))

    assert asyncio.run(list_versions()) == {"digest": ("one", None)}


def test_unreadable_directory_keeps_last_valid_version(tmp_path, flow_file):
    async def replace_directory():
        async with open_services(tmp_path) as services:
            watcher = DeploymentWatcher(FlowCatalog(flow_file.parent), services, None)
            await watcher.refresh()
            flow_file.parent.rename(tmp_path / "moved")
            flow_file.parent.touch()
            return await watcher.get("digest")

    assert asyncio.run(replace_directory()).compiled_flow.program.flow.nodes["say"].value == "one"
