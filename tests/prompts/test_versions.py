"""Prompt versions, templates and prompt files."""

import asyncio

import pytest

import perdure
from perdure import Conflict, FlowError, NotFound, UsageError
from support.commands import run_cli

FLOW = """
    # A comment that must stay
    inputs: {topic: {type: string, default: cats}}
    nodes:
      draft:
        type: llm   # and this one
        model: lab
        system: {file: system.md}
        prompt: |
          Write about {{ inputs.topic }}.
          Be brief.

        # and this
        retries: 0
      each:
        type: map
        over: []
        nodes: {inner: {type: llm, model: lab, prompt: Hi, undo: {type: llm, model: lab, prompt: Sorry}}}
    tools:
      ask: {run: {type: llm, model: lab, prompt: Ask}}
"""


@pytest.fixture
def flow(write_unique_flow, tmp_path):
    (tmp_path / "system.md").write_text("You write.\n")
    return write_unique_flow(FLOW)


def test_all_prompts_listed_and_editable(client, flow):
    names = [prompt.name for prompt in client.prompts(flow) if prompt.text]
    assert set(names) == {
        "draft.system",
        "draft.prompt",
        "each.inner.prompt",
        "each.inner~undo.prompt",
        "tool:ask.prompt",
    }
    for name in [*names, "each.inner.system"]:
        client.set_prompt(flow, name, f"For {name}")
    assert all(prompt.text == f"For {prompt.name}" for prompt in client.prompts(flow) if prompt.text)


@pytest.mark.parametrize(
    "encode_file", [lambda content: content, lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")]
)
@pytest.mark.parametrize("name", ["draft", "draft.system"])
def test_restore_reproduces_file_bytes(client, flow, tmp_path, name, encode_file):
    files = [flow, tmp_path / "system.md"]
    for file in files:
        file.write_bytes(encode_file(file.read_bytes()))
        file.chmod(0o640)
    original_content = [file.read_bytes() for file in files]
    assert client.save_prompt(flow, name, "The first").number == 1
    assert client.set_prompt(flow, name, "Something: else\n# entirely").number == 2
    assert sum(file.read_bytes() != old_content for file, old_content in zip(files, original_content, strict=True)) == 1
    assert client.restore_prompt(flow, name, 1).description == "The first"
    assert [file.read_bytes() for file in files] == original_content
    assert {file.stat().st_mode & 0o777 for file in files} == {0o640}


def test_replaced_text_saved_as_version(client, flow):
    client.save_prompt(flow, "draft")
    flow.write_text(flow.read_text().replace("brief", "thorough"))
    assert client.compare_prompts(flow, "draft").splitlines()[-2:] == ["-Be brief.", "+Be thorough."]
    client.restore_prompt(flow, "draft", 1)
    assert client.prompt_text(flow, "draft", 2).endswith("Be thorough.\n")
    assert client.compare_prompts(flow, "draft", 2, 1).splitlines()[-2:] == ["-Be thorough.", "+Be brief."]
    assert client.save_prompt(flow, "draft").number == 1


def test_run_keeps_its_prompt_version(client, flow, model):
    client.save_prompt(flow, "draft.system")
    first_run = client.run(flow)
    client.set_prompt(flow, "draft.system", "You edit.")
    second_run = client.run(flow)
    versions_by_run = [
        {prompt.name: prompt.version for prompt in client.prompts_used(run.id)} for run in (first_run, second_run)
    ]
    assert [(versions["draft.system"], versions["draft.prompt"]) for versions in versions_by_run] == [
        (1, None),
        (2, None),
    ]
    client.rerun(first_run.id, "draft")
    assert [request.system for request in model.requests] == ["You write.", "You edit.", "You write."]


def test_rejected_edit_leaves_file_unchanged(client, flow):
    original_content = flow.read_bytes()
    with pytest.raises(FlowError, match=r"with that text: .*topik"):
        client.set_prompt(flow, "draft", "{{ inputs.topik }}")
    with pytest.raises(UsageError, match="from 1 to"):
        client.set_prompt(flow, "draft", " ")
    with pytest.raises(Conflict):
        client.set_prompt(flow, "draft", "New", replacing="What it was once")
    with pytest.raises(NotFound, match="did you mean 'draft'"):
        client.save_prompt(flow, "drift")
    with pytest.raises(NotFound, match="no saved versions"):
        client.restore_prompt(flow, "draft", 1)
    assert flow.read_bytes() == original_content


def test_edit_preserves_symbolic_link(client, flow, tmp_path):
    (tmp_path / "system.md").rename(tmp_path / "real.md")
    (tmp_path / "system.md").symlink_to("real.md")
    client.set_prompt(flow, "draft.system", "New")
    assert (tmp_path / "real.md").read_text() == "New\n"


def test_concurrent_saves_get_distinct_numbers(flow, shared_home):
    async def save():
        async with perdure.AsyncClient(home=shared_home) as client:
            return await asyncio.gather(*(client.save_prompt(flow, "draft", text=f"Text {n}") for n in range(8)))

    assert sorted(version.number for version in asyncio.run(save())) == list(range(1, 9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Fine\n\n{{ inputs.topik }}", "system.md:3"),
        (b"Fine\n{% if %}", "system.md:2"),
        ("Hi".encode("utf-16"), "save it as UTF-8"),
        (b"caf\xe9", "save it as UTF-8"),
        (b"\n", "is empty"),
        (b"x" * 2_000_001, "larger than the limit"),
    ],
    ids=["name", "syntax", "utf-16", "latin-1", "empty", "large"],
)
def test_prompt_file_error_names_file(flow, tmp_path, content, message):
    (tmp_path / "system.md").write_bytes(content)
    assert message in str(*perdure.check(flow))


def test_builtin_templates_produce_valid_prompts(client, flow):
    builtin_templates = [template for template in client.prompt_templates() if template.builtin]
    assert [template.name for template in builtin_templates] == ["role", "normalise", "extract", "classify", "write"]
    for template in builtin_templates:
        text = client.fill_prompt_template(template.name, dict.fromkeys(template.blanks, "{{ inputs.topic }}"))
        client.set_prompt(flow, "draft", text)
        assert "[[" not in text and client.prompt_text(flow, "draft") == text
    with pytest.raises(UsageError, match="needs a value for audience, tone"):
        client.fill_prompt_template("role", {"role": "a poet"})


def test_save_fill_and_delete_template(client):
    assert client.save_prompt_template("mine", "[[a]] and [[b]]").blanks == ["a", "b"]
    assert client.fill_prompt_template("mine", {"a": "[[b]]", "b": "\\1"}) == "[[b]] and \\1"
    for existing_name in ("mine", "role"):
        with pytest.raises(Conflict):
            client.save_prompt_template(existing_name, "Other")
    client.delete_prompt_template("mine")
    with pytest.raises(NotFound):
        client.prompt_template("mine")


def test_prompt_commands(flow):
    original_content = flow.read_bytes()
    assert run_cli("prompt", "save", flow, "draft", "-m", "The first").stdout == "draft is version 1\n"
    use_result = run_cli(
        "prompt", "use", flow, "draft", "classify", "-s", "categories=a=b", "-s", "text={{ inputs.topic }}"
    )
    assert use_result.stdout == "draft is version 2\n"
    assert "\n+a=b\n" in run_cli("prompt", "diff", flow, "draft", 1, 2).stdout
    assert run_cli("prompt", "restore", flow, "draft", 1).status == 0
    assert flow.read_bytes() == original_content
    missing_result = run_cli("prompt", "show", flow, "draft", 7)
    assert (missing_result.status, missing_result.stderr) == (
        2,
        "draft.prompt has no version 7; its latest version is 2\n",
    )


def test_shared_prompt_file_validated_for_every_node(client, write_unique_flow, tmp_path):
    (tmp_path / "both.md").write_text("Hi")
    flow = write_unique_flow(
        "nodes: {a: {type: llm, vars: {x: 1}, prompt: {file: both.md}}, b: {type: llm, prompt: {file: both.md}}}"
    )
    with pytest.raises(FlowError, match=r"nodes\.b\.prompt"):
        client.set_prompt(flow, "a", "{{ x }}")
