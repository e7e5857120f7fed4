"""Backing up a data directory that is in use, and restoring it."""

import json
import random
import sqlite3
import stat
import threading
import zipfile
from collections import Counter
from contextlib import closing

import pytest

import perdure
from perdure_worker.backups.archive import MANIFEST_FILE
from perdure_worker.embedded import temporal_server
from support import commands
from support.effects import create_note_node, read_notes
from support.model_server import ScriptedResponse


def create_backup(home, path):
    with perdure.Client(home=home) as client:
        return client.backup(path)


def restore_backup(home, path, **options):
    with perdure.Client(home=home) as client:
        return client.restore(path, **options)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def edit_manifest(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[MANIFEST_FILE] = json.dumps(json.loads(members[MANIFEST_FILE]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.fixture
def idle_home(tmp_path):
    """A data directory with a store and no Temporal server."""
    with perdure.Client(home=tmp_path / "idle") as client:
        client.save_prompt_template("mine", "text")
    return tmp_path / "idle"


@pytest.fixture
def archive_path(idle_home, tmp_path):
    create_backup(idle_home, tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


@pytest.fixture(scope="module")
def source_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    yield home
    temporal_server.stop_server(home, force=True)


@pytest.fixture
def target_home(tmp_path):
    yield tmp_path / "target ?#%é"
    temporal_server.stop_server(tmp_path / "target ?#%é", force=True)


def test_backup_during_batch_completes_each_row_once(source_home, target_home, model, write_flow, tmp_path):
    flow = write_flow("""
        inputs: {n: {type: integer}}
        nodes: {say: {type: llm, model: lab, prompt: "row {{ inputs.n }}"}}
        outputs: {reply: "{{ say.text }}"}
        """)
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse(
        request.prompt.upper(), resume_event=resume_event if request.number >= 30 else None
    )
    with perdure.Client(home=source_home) as source:
        source.start_batch(flow, [{"n": n} for n in range(40)], id="rows", concurrency=4)
        model.wait(10)
        source.backup(tmp_path / "backup.zip")
        resume_event.set()
        assert source.wait_batch("rows").completed == 40

    # The original server is still running, and must not be confused with the restored one.
    environment = {"PERDURE_HOME": str(target_home)}
    restored = commands.run_cli("restore", tmp_path / "backup.zip", env=environment)
    assert "Unfinished, for `perdure resume`: rows" in restored.stdout, restored.stderr
    with closing(sqlite3.connect(target_home / "store.db")) as connection:
        recorded_ids = [id for (id,) in connection.execute("SELECT run FROM calls WHERE result IS NOT NULL")]
    assert 6 <= len(recorded_ids) <= 30
    with perdure.Client(home=target_home) as client:
        batch = client.resume_batch("rows")
        rows = [(row.row, row.outputs["reply"]) for row in client.batch_rows("rows")]
    assert (batch.completed, batch.usage.total_tokens) == (40, 600)
    assert rows == [(n + 1, f"ROW {n}") for n in range(40)]
    recorded_prompts = {f"row {int(id.partition(':')[2]) - 1}" for id in recorded_ids}
    assert Counter(model.prompts) == {f"row {n}": 1 if f"row {n}" in recorded_prompts else 2 for n in range(40)}


def test_restored_run_asks_before_repeating_side_effects(source_home, target_home, write_flow, tmp_path):
    flow = write_flow(f"""
        nodes:
          before: {create_note_node("before")}
          ask: {{type: approval, message: ok, after: [before]}}
          first: {create_note_node("first", after=["ask"])}
          second: {create_note_node("second", after=["first"])}
        """)
    with perdure.Client(home=source_home) as source:
        source.run(flow, id="effects")
        source.backup(tmp_path / "backup.zip")
        source.approve("effects")
        assert source.wait("effects", through_requests=True).status == "completed"
    with perdure.Client(home=target_home) as client:
        assert client.restore(tmp_path / "backup.zip").unfinished_runs == ["effects"]
        client.approve("effects")
        (request,) = client.resume("effects").requests
        assert (request.kind, request.node) == ("uncertain", "first")
        assert read_notes(tmp_path) == ["before", "first", "second"]
        assert "restored from a backup" in request.message
        client.approve("effects")
        assert client.resume("effects").status == "completed"
    assert read_notes(tmp_path) == ["before", "first", "second", "first", "second"]

    restore_backup(tmp_path / "unmarked", tmp_path / "backup.zip", repeat_effects=True)
    with closing(sqlite3.connect(tmp_path / "unmarked/store.db")) as connection:
        assert connection.execute("SELECT restored FROM runs WHERE id = 'effects'").fetchall() == [(None,)]


def test_databases_are_copied_at_one_instant(idle_home, tmp_path):
    (idle_home / "temporal").mkdir()
    names = ("temporal/temporal.db", "store.db")
    connections = [sqlite3.connect(idle_home / name, autocommit=True, check_same_thread=False) for name in names]
    for connection in connections:
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; CREATE TABLE counter AS SELECT 0 AS n"
        )
    stopped = threading.Event()

    def increment_counters():
        while not stopped.wait(0.001):
            for connection in connections:
                connection.execute("UPDATE counter SET n = n + 1")

    def read_counter(path):
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT n FROM counter").fetchone()[0]

    thread = threading.Thread(target=increment_counters)
    thread.start()
    try:
        for index in range(5):
            create_backup(idle_home, tmp_path / "backup.zip")
            restore_backup(tmp_path / str(index), tmp_path / "backup.zip")
            temporal_count, store_count = (read_counter(tmp_path / str(index) / name) for name in names)
            assert temporal_count - store_count in (0, 1)
    finally:
        stopped.set()
        thread.join()
        for connection in connections:
            connection.close()
    assert store_count > 0


def test_backup_has_keys_but_no_process_state(idle_home, tmp_path):
    included = ["local.key", "temporal/version.json", "tokens/abc"]
    omitted = ["hosts/abc", "local.lock", "ollama/model", "temporal/daemon.json", "temporal/daemon.log", "old.zip"]
    for name in included + omitted:
        (idle_home / name).parent.mkdir(exist_ok=True)
        (idle_home / name).write_text(name)
    (idle_home / "temporal/temporal.db").touch()
    result = commands.run_cli("backup", tmp_path / "backup.zip", "--json", env={"PERDURE_HOME": str(idle_home)})
    assert result.json["size_bytes"] == (tmp_path / "backup.zip").stat().st_size
    home = tmp_path / "restored"
    restore_backup(home, tmp_path / "backup.zip")
    assert list_files(home) == sorted([*included, "store.db", "temporal/temporal.db"])
    assert [(home / name).read_text() for name in included] == included
    for path in [tmp_path / "backup.zip", home, *home.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_failed_backup_leaves_destination_unchanged(idle_home, archive_path, tmp_path):
    (tmp_path / "flow.yaml").write_text("name: mine")
    for destination in (tmp_path / "flow.yaml", idle_home):
        with pytest.raises(perdure.Conflict, match="is not a Perdure backup"):
            create_backup(idle_home, destination)
    with pytest.raises(perdure.SetupError, match="No such file or directory"):
        create_backup(idle_home, tmp_path / "missing/backup.zip")
    with pytest.raises(perdure.NotFound, match="nothing to back up"):
        create_backup(tmp_path / "missing", archive_path)
    content = archive_path.read_bytes()
    with (idle_home / "store.db").open("r+b") as file:
        file.seek(20 * 4096)
        file.write(b"\xff" * 4096)
    with pytest.raises(perdure.SetupError, match=r"damaged|malformed"):
        create_backup(idle_home, archive_path)
    assert archive_path.read_bytes() == content
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup.zip", "flow.yaml", "idle"]


def test_damaged_archive_is_rejected_without_residue(archive_path, tmp_path):
    content = archive_path.read_bytes()
    generator = random.Random(1)
    damaged_contents = [content[:length] for length in (0, 10, len(content) // 2, len(content) - 1)]
    # Headers and the central directory are at the two ends.
    for index in [*generator.sample(range(len(content)), 10), *range(0, 200, 20), *range(-150, 0, 6)]:
        damaged = bytearray(content)
        damaged[index] ^= 1 << generator.randrange(8)
        damaged_contents.append(damaged)
    rejected_count = 0
    for index, damaged in enumerate(damaged_contents):
        archive_path.write_bytes(damaged)
        home = tmp_path / f"home-{index}"
        with perdure.Client(home=home) as client:
            try:
                client.restore(archive_path)
            except perdure.PerdureError:
                rejected_count += 1
                assert not home.exists()
            else:  # The bit was in a field that is not used, such as a timestamp.
                assert client.prompt_template("mine").text == "text"
    assert rejected_count > 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"release": "999.0.0"}, "created by Perdure 999.0.0"),
        ({"files": ["store.db", "../outside.key"]}, "unexpected file"),
        ({"files": ["store.db", "local.key"]}, "no item named 'local.key'"),
        ({"files": []}, "has no store.db"),
        ({"created": "yesterday"}, "manifest is invalid"),
    ],
)
def test_invalid_manifest_is_rejected(archive_path, tmp_path, changes, message):
    edit_manifest(archive_path, **changes)
    (tmp_path / "empty").mkdir()
    with pytest.raises(perdure.UsageError, match=message):
        restore_backup(tmp_path / "empty", archive_path)
    assert list((tmp_path / "empty").iterdir()) == []


def test_store_of_newer_revision_is_rejected(idle_home, tmp_path):
    with closing(sqlite3.connect(idle_home / "store.db", autocommit=True)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '999'")
    create_backup(idle_home, tmp_path / "backup.zip")
    with pytest.raises(perdure.SetupError, match="newer Perdure"):
        restore_backup(tmp_path / "restored", tmp_path / "backup.zip")
    assert not (tmp_path / "restored").exists()


def test_restore_requires_empty_directory_except_stale_staging(idle_home, archive_path, tmp_path):
    with pytest.raises(perdure.Conflict, match="is not empty"):
        restore_backup(idle_home, archive_path)
    (tmp_path / "killed/.restoring").mkdir(parents=True)
    (tmp_path / "killed/.restoring/stale.key").touch()
    restore_backup(tmp_path / "killed", archive_path)
    assert list_files(tmp_path / "killed") == ["store.db"]


@pytest.mark.parametrize("operation", [create_backup, restore_backup])
def test_postgresql_or_cluster_is_rejected(operation, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", "127.0.0.1:1")
    with pytest.raises(perdure.UsageError, match="name a cluster"):
        operation(tmp_path, tmp_path / "backup.zip")
    monkeypatch.setenv("PERDURE_DATABASE_URL", "postgresql://127.0.0.1:1/unused")
    with pytest.raises(perdure.UsageError, match="pg_dump"):
        operation(tmp_path, tmp_path / "backup.zip")


def test_restore_revokes_tokens_unless_they_are_kept(tmp_path):
    with perdure.Client(home=tmp_path / "original") as client:
        client.create_token("ci", "viewer")
        client.backup(tmp_path / "backup.zip")
    with perdure.Client(home=tmp_path / "default") as client:
        assert client.restore(tmp_path / "backup.zip").revoked_tokens == ["ci"]
        assert client.tokens() == []
        assert [(action.kind, action.target) for action in client.actions(actor="restore")] == [("revoke_token", "ci")]
    with perdure.Client(home=tmp_path / "kept") as client:
        assert client.restore(tmp_path / "backup.zip", keep_tokens=True).revoked_tokens == []
        assert [token.name for token in client.tokens()] == ["ci"]
