"""Prompt optimisation, with a scripted model whose accuracy depends on keywords in the prompt."""

import re

import pytest

from perdure import SetupError, UsageError
from perdure.prompts.optimizer import APPROACHES
from perdure.prompts.texts import variable_faults
from support.commands import TerminalCommand
from support.model_server import ScriptedResponse

FLOW = """
    inputs: {n: {type: integer}}
    nodes:
      before: {type: shell, script: "echo ran > notes"}
      judge:
        type: llm
        after: before
        model: {model: lab/small, price: {input: 1000, output: 1000}}
        prompt: "Judge {{ inputs.n }}"  # stays
        schema: {type: object, properties: {kind: {enum: [odd, even]}}, required: [kind]}
"""
ROWS = [{"n": n, "expected": ("even", "odd")[n % 2]} for n in range(100, 108)]


def is_rewrite_request(request):
    return "You improve prompts" in request.system


def classify_parity(request, memorized_numbers=()):
    """Answer correctly if the prompt contains "Think" or one of `memorized_numbers`. Otherwise answer "odd"."""
    n = int(re.search(r"\d+", request.prompt)[0])
    return {"kind": ("even", "odd")[n % 2] if "Think" in request.prompt or n in memorized_numbers else "odd"}


def create_responder(*texts):
    def respond(request):
        if not is_rewrite_request(request):
            return classify_parity(request)
        text = next(text for text, approach in zip(texts, APPROACHES, strict=False) if approach in request.prompt)
        return text if isinstance(text, ScriptedResponse) else {"prompt": text, "notes": "Changed."}

    return respond


def get_training_numbers(model):
    return {
        int(n)
        for request in model.requests
        if is_rewrite_request(request)
        for n in re.findall(r"\b10\d\b", request.prompt)
    }


def test_rewrite_missing_tag_requested_again(client, write_unique_flow, model):
    flow = write_unique_flow(FLOW)
    original_content = flow.read_bytes()
    model.script({"prompt": "Judge it", "notes": ""}, {"prompt": "Judge {{inputs.n}} well", "notes": "Clearer."})
    result = client.optimise_prompt(flow, "judge", goal="fewer mistakes")
    assert "fewer mistakes" in model.prompts[0] and "{{ inputs.n }} is missing" in model.prompts[1]
    assert result.difference.splitlines()[-2:] == ["-Judge {{ inputs.n }}", "+Judge {{inputs.n}} well"]
    assert (result.usage.total_tokens, result.usage.cost) == (30, pytest.approx(0.03))
    assert (client.show(result.run).flow, flow.read_bytes()) == ("optimise-prompt", original_content)


def test_no_valid_rewrite_raises_setup_error(client, write_unique_flow, model):
    model.respond = create_responder("Judge it")
    with pytest.raises(SetupError, match=r"no usable rewrite: \{\{ inputs.n \}\} is missing.*45 tokens"):
        client.optimise_prompt(write_unique_flow(FLOW), "judge")


def test_best_candidate_on_held_out_rows_proposed(client, write_unique_flow, model, tmp_path):
    model.respond = create_responder("Guess {{ inputs.n }}", ScriptedResponse(status=400), "Think about {{ inputs.n }}")
    table = tmp_path / "examples.csv"
    table.write_text("N;Expected\n" + "".join(f"{row['n']};{row['expected']}\n" for row in ROWS))
    result = client.optimise_prompt(write_unique_flow(FLOW), "judge", examples=table)
    assert result.text == "Think about {{ inputs.n }}"
    assert [(trial.correct, trial.rows) for trial in result.trials] == [(2, 4), (2, 4), (4, 4)]
    evaluated_numbers = [{row.inputs["n"] for row in client.batch_rows(trial.batch)} for trial in result.trials]
    assert evaluated_numbers == [set(range(100, 108)) - get_training_numbers(model)] * 3
    assert result.usage.total_tokens == 15 * (len(model.requests) - 1)
    assert not (tmp_path / "notes").exists()


def test_overfitted_candidate_not_proposed(client, write_unique_flow, model):
    def respond(request):
        if is_rewrite_request(request):
            return {"prompt": "Recall {{ inputs.n }}", "notes": ""}
        return classify_parity(request, get_training_numbers(model) if "Recall" in request.prompt else ())

    model.respond = respond
    result = client.optimise_prompt(write_unique_flow(FLOW), "judge", examples=ROWS * 2, candidates=1)
    assert (result.text, [trial.correct for trial in result.trials]) == (None, [2, 2])


def test_row_with_provider_error_excluded_from_scores(client, write_unique_flow, model):
    def respond(request):
        if is_rewrite_request(request):
            return {"prompt": "Guess {{ inputs.n }}", "notes": ""}
        is_odd = classify_parity(request, range(200)) == {"kind": "odd"}
        if is_odd and get_training_numbers(model) and request.prompt.startswith("Judge") and not failed_requests:
            failed_requests.append(request)
            return ScriptedResponse(status=400)
        return classify_parity(request)

    failed_requests = []
    model.respond = respond
    result = client.optimise_prompt(write_unique_flow(FLOW), "judge", examples=ROWS, candidates=1)
    assert (result.text, [(trial.correct, trial.rows) for trial in result.trials]) == (None, [(1, 3), (1, 3)])


@pytest.mark.parametrize("examples", [None, ROWS])
def test_rejected_key_leaves_nothing_paused(client, write_unique_flow, model, examples):
    model.script({"prompt": "Judge it", "notes": ""} if examples is None else {"kind": "odd"})
    model.respond = lambda _: ScriptedResponse(status=401)
    with pytest.raises(SetupError) as error:
        client.optimise_prompt(write_unique_flow(FLOW), "judge", examples=examples)
    execution_id = re.search(r"the (?:run|batch) ([\w-]+)", str(error.value))[1]
    record = client.show(execution_id) if examples is None else client.show_batch(execution_id)
    assert record.status in ("completed", "failed", "cancelled")


def test_node_outputs_read_from_columns(client, write_unique_flow, model):
    flow = write_unique_flow(
        """
        nodes:
          fetch: {type: shell, script: "exit 1"}
          judge: {type: llm, model: lab, system: Be fair, after: fetch, prompt: "${1}"}
        """
    )

    def respond(request):
        if is_rewrite_request(request):
            return {"prompt": "Shout", "notes": ""}
        return f"{request.prompt} !" if request.system == "Shout" else " !"

    model.respond = respond
    rows = [{"fetch.text": letter, "expected": f"{letter.upper()}  !"} for letter in "abcd"]
    result = client.optimise_prompt(flow, "judge.system", examples=rows, candidates=1)
    assert (result.text, [trial.correct for trial in result.trials]) == ("Shout", [0, 2])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:3] * 2, "at least 4 different examples, not 3"),
        ([*ROWS, {"n": 1}], "example 9: no expected answer"),
        ([*ROWS, {"expected": "odd"}], "example 9: no value for n"),
        ([*ROWS, {"n": "one", "expected": "odd"}], "example 9: n "),
        ([*ROWS, {"n": 1, "expected": "prime"}], "example 9: expected does not match"),
        ([*ROWS, {"n": 100, "expected.kind": "odd"}], "example 9: an earlier example has the same inputs"),
    ],
)
def test_invalid_examples_rejected_before_model_calls(client, write_unique_flow, model, rows, message):
    with pytest.raises(UsageError, match=message):
        client.optimise_prompt(write_unique_flow(FLOW), "judge", examples=rows)
    assert model.requests == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("n,expected.kind\n", "has no examples"),
        ("other,expected\n1,odd\n2,even\n", "no column for the input 'n'"),
        ("n,answer\n1,odd\n", "no column for the input 'expected'"),
        ("n,expected.kind\n1,odd\n2,evn\n", "line 3: .* did you mean 'even'"),
    ],
)
def test_invalid_table_error_names_cause(client, write_unique_flow, tmp_path, table, message):
    (tmp_path / "examples.csv").write_text(table)
    flow = write_unique_flow(FLOW.replace("type: integer", "type: integer, default: 1"))
    with pytest.raises(UsageError, match=message):
        client.optimise_prompt(flow, "judge", examples=tmp_path / "examples.csv")


@pytest.mark.parametrize(
    ("rewritten", "expected_errors"),
    [
        ("{%if a%}So {{b}}{%endif%} and ${1}, ${1}", []),
        ("{% if a %}{{ b }}{% endif %} $${1}", ["${1} is missing"]),
        ("{% if a %}{% endif %}{{ b }} ${1}", ["{{ b }} must stay inside the same blocks", "{{ b }} is new there"]),
        ("{% if a %}{{ b }}{% endif %} ${1} {{ secret }}", ["{{ secret }} is new"]),
        ("{% if a %}{# {{ b }} #}{% endif %} ${1}", ["{{ b }} is missing"]),
    ],
)
def test_rewrite_must_preserve_template_tags(rewritten, expected_errors):
    assert variable_faults("{% if a %}{{ b }}{% endif %} ${1}", rewritten) == expected_errors


@pytest.mark.parametrize("answer", ["y", ""])
def test_optimise_command_shows_diff_and_cost_before_confirmation(client, write_unique_flow, model, answer):
    flow = write_unique_flow(FLOW)
    original_content = flow.read_text()
    model.respond = create_responder("Think about {{ inputs.n }}")
    with TerminalCommand("prompt", "optimise", flow, "judge") as terminal:
        terminal.expect("Use it?")
        assert "+Think about" in terminal.screen and "15 tokens, $0.0150" in terminal.screen
        assert flow.read_text() == original_content
        terminal.answer("Use it?", answer)
        assert terminal.wait().status == 0
    assert flow.read_text() == (original_content.replace("Judge {{", "Think about {{") if answer else original_content)
    assert [version.text[:5] for version in client.prompt_versions(flow, "judge")] == ["Judge", "Think"]
