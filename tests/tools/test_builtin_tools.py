"""The built-in file tools and `bash`."""

import asyncio
import os

import pytest
from jsonschema import validate

from perdure_activities.runtime.environment import Environment
from perdure_activities.tools.builtin import run_builtin
from perdure_activities.tools.files import search
from perdure_activities.tools.output_format import truncate_for_model
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.errors import StepError


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "work"
    (root / "src").mkdir(parents=True)
    (root / "src" / "a.py").write_text("one\ntwo\nthree\n")
    (root / ".env").write_text("SHOP_API_KEY=private-in-env\n")
    (tmp_path / "outside.txt").write_text("private outside")
    (root / "up").symlink_to(tmp_path)
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "dangling").symlink_to(tmp_path / "new.txt")
    (root / "alias").symlink_to(root / ".env")
    (root / "hard").hardlink_to(root / ".env")
    (root / "loop").symlink_to(root / "loop")
    return root


def run_tool(root, name, **arguments):
    validate(arguments, BUILTIN_TOOLS[name].parameters)
    return asyncio.run(run_builtin(name, arguments, workspace=root, environment=Environment(root)))


def test_list_glob_grep_and_read_output(root):
    assert run_tool(root, "list") == "loop\nsrc/"
    assert run_tool(root, "glob", pattern="**/*") == run_tool(root, "glob", pattern="*.py", path="src") == "src/a.py"
    assert run_tool(root, "glob", pattern="*.py") == "[No file matches.]"
    assert run_tool(root, "grep", pattern="^T", ignore_case=True, glob="*.py") == "src/a.py:2:two\nsrc/a.py:3:three"
    assert run_tool(root, "grep", pattern="private") == "[No line matches.]"
    assert run_tool(root, "read", path="src/a.py", offset=2, limit=1).startswith("two\n[Truncated: lines 2 to 2 of 3")


@pytest.mark.parametrize(
    "path",
    [
        *("../outside.txt", "{outside}", "link.txt", "up/outside.txt", "dangling", "loop/../link.txt"),
        *(".env", "src/../.env", "src/.ENV.local", "alias", "hard"),
    ],
)
def test_file_tools_reject_outside_and_secret_paths(root, path):
    path = path.format(outside=root.parent / "outside.txt")
    arguments_by_tool = {"write": {"content": "x"}, "edit": {"old": "private", "new": "x"}, "read": {}, "list": {}}
    for name, arguments in {**arguments_by_tool, "grep": {"pattern": "."}, "glob": {"pattern": "*"}}.items():
        with pytest.raises(StepError, match=r"outside the workspace|may hold secrets"):
            run_tool(root, name, path=path, **arguments)
    assert sorted(os.listdir(root.parent)) == ["outside.txt", "work"]
    assert (root.parent / "outside.txt").read_text() == "private outside"


def test_edit_preserves_encoding_line_endings_and_mode(root):
    file = root / "run.sh"
    file.write_bytes(b"caf\xe9\r\na\r\nb\r\nb\r\n")
    file.chmod(0o750)
    with pytest.raises(StepError, match="occurs 2 times"):
        run_tool(root, "edit", path="run.sh", old="b", new="c")
    run_tool(root, "edit", path="run.sh", old="a\nb", new="x\ny")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"caf\xe9\r\nx\r\ny\r\nb\r\n", 0o750)


def test_concurrent_edits_all_applied(root):
    run_tool(root, "write", path="new/list.txt", content="".join(f"<{index}>" for index in range(20)))

    async def main():
        edits = ({"path": "new/list.txt", "old": f"<{index}>", "new": "."} for index in range(20))
        calls = [run_builtin("edit", edit, workspace=root, environment=Environment()) for edit in edits]
        await asyncio.gather(*calls)

    asyncio.run(main())
    assert run_tool(root, "read", path="new/list.txt") == "." * 20
    assert os.listdir(root / "new") == ["list.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [("(a|aa)+$", "took more than"), ("(a{9999}){9999}", "too large"), ("(", "not a regular")],
)
def test_grep_rejects_slow_or_invalid_pattern(root, monkeypatch, pattern, expected_message):
    monkeypatch.setattr(search, "SEARCH_TIMEOUT_SECONDS", 0.2)
    (root / "slow.txt").write_text("a" * 100 + "!")
    os.mkfifo(root / "pipe")
    with pytest.raises(StepError, match=expected_message):
        run_tool(root, "grep", pattern=pattern)


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [("pipe", "not a file"), ("missing", "No such file"), ("a\0", "null"), ("loop", "links")],
)
def test_read_rejects_unreadable_path(root, path, expected_message):
    os.mkfifo(root / "pipe")
    with pytest.raises(StepError, match=expected_message):
        run_tool(root, "read", path=path)


@pytest.mark.parametrize("pattern", ["**/" + "*a" * 20 + "b", "**/*/" * 20 + "b"], ids=["wildcards", "directories"])
def test_glob_does_not_backtrack(tmp_path, pattern):
    directory = tmp_path.joinpath(*"a" * 50)
    directory.mkdir(parents=True)
    (directory / ("a" * 100)).touch()
    assert run_tool(tmp_path, "glob", pattern=pattern) == "[No file matches.]"


def test_bash_does_not_inherit_secrets(root, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "private-in-worker")
    text = run_tool(root, "bash", command='echo "[$SHOP_API_KEY$OTHER_TOKEN]"; cat .env >&2; exit 2')
    assert text == "[]\n[stderr]\nSHOP_API_KEY=[secret SHOP_API_KEY]\n[exit code 2]"


def test_truncation_preserves_head_and_tail():
    truncated = truncate_for_model("start" + "x" * 100_000 + "end")
    assert truncated.startswith("start") and truncated.endswith("end") and "50,008 of 100,008" in truncated
    assert truncate_for_model("short") == "short"
