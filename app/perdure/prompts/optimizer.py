"""`PromptOptimizer`: has a model rewrite a prompt in `optimise.yaml`, and evaluates the rewrites as batches."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.batches.service import BatchService
from perdure.prompts.evaluation import TrialBuilder
from perdure.prompts.examples import Example, Examples, get_answer, split_examples
from perdure.prompts.prompt_fields import PromptField
from perdure.prompts.records import Optimisation, Trial
from perdure.prompts.texts import format_diff, is_same_text, list_template_tags
from perdure.records import BatchRow, RunRecord, Usage
from perdure.runs.service import RunService
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import SetupError, UsageError
from perdure_flow.loader.document import Document
from perdure_flow.loader.flow_loader import read_flow
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.selection import ModelSelector, UnrenderedModelError

APPROACHES = (
    "Make it clear and specific: the task, what a good answer holds, and its form. Add no length for its own sake.",
    "Spell out how to decide the cases that are easy to get wrong.",
    "Make it as short and direct as it can be without losing a rule.",
    "Add two or three short examples of your own that show the answer's exact form.",
    "Set it out as numbered steps, with the data kept apart from the instructions.",
)
"""The instruction for each candidate."""
_MAX_FEEDBACK_EXAMPLES = 16
_MAX_FEEDBACK_VALUE_LENGTH = 1500
_REWRITER_MODEL_FIELDS = {"model", "profile", "extra_body", "limits", "price"}
_WRONG_ANSWER_ERROR_TYPES = ("invalid_output", "limit", "refused", "context_length")
"""The errors that count as a wrong answer. Any other error is no evidence about the prompt."""


@dataclass
class _TrialBatch:
    """The results of one prompt, with one row for each example."""

    text: str
    batch_id: str
    rows: list[BatchRow]


@dataclass
class _Rewrites:
    run_id: str
    notes_by_text: dict[str, str]
    """Each valid rewrite that differs from the original, with the model's description of its changes."""


class PromptOptimizer:
    """Its runs and batches fail in an outage instead of pausing, because nothing would read a resumed one's result."""

    def __init__(self, runs: RunService, batches: BatchService, field: PromptField, *, read_paths: bool) -> None:
        self._runs = runs
        self._batches = batches
        self._field = field
        self._read_paths = read_paths
        self._site = compile_flow(field.flow).sites[field.node_ref]
        self._original_text = field.require_text()
        self._usages: list[Usage] = []

    async def rewrite_once(self, goal: str, model: str | None) -> Optimisation:
        """Propose one rewrite, without evaluating it."""
        rewrites = await self._generate_rewrites(goal, model, feedback=[], candidate_count=1)
        return self._build_result(rewrites, next(iter(rewrites.notes_by_text), None), trials=[])

    async def optimize_against_examples(
        self, examples: Examples, goal: str, model: str | None, candidate_count: int
    ) -> Optimisation:
        """Generate rewrites from half of the examples, and propose one if it beats the original on the other half."""
        if not 1 <= candidate_count <= len(APPROACHES):
            raise UsageError(f"candidates must be from 1 to {len(APPROACHES)}, not {candidate_count}")
        builder = TrialBuilder(self._field, self._site)
        all_examples = await asyncio.to_thread(builder.read_examples, examples, read_paths=self._read_paths)
        training_examples, held_out_examples = split_examples(all_examples)
        training_batch = await self._run_trial(builder, self._original_text, training_examples)
        feedback = _build_feedback(training_examples, training_batch.rows)
        rewrites = await self._generate_rewrites(goal, model, feedback, candidate_count)
        texts = [self._original_text, *rewrites.notes_by_text]
        trial_batches = [await self._run_trial(builder, text, held_out_examples) for text in texts]
        trials = _score_trials(held_out_examples, trial_batches)
        best_trial = max(trials, key=lambda trial: trial.correct)  # The original is first, so it wins a tie.
        return self._build_result(rewrites, None if best_trial is trials[0] else best_trial.text, trials)

    async def _generate_rewrites(
        self, goal: str, model: str | None, feedback: list[Any], candidate_count: int
    ) -> _Rewrites:
        inputs = {
            "prompt": self._original_text,
            "variables": list_template_tags(self._original_text),
            "setting": self._describe_prompt_context(),
            "goal": goal,
            "examples": feedback,
            "approaches": APPROACHES[:candidate_count],
        }
        rewriter_fields = self._get_node_model().model_dump(include=_REWRITER_MODEL_FIELDS, exclude_none=True)
        flow = read_flow(Path(__file__).with_name("optimise.yaml"))
        flow = self._inherit_configuration(flow, rewriter=ModelConfig(**rewriter_fields))
        record = await self._runs.run(flow, inputs, model=model, on_error="interrupt")
        self._usages.append(record.usage)
        self._check_rewrite_run(record)

        trailing_newlines = self._original_text[len(self._original_text.rstrip("\n")) :]
        notes_by_text = {}
        for candidate in record.outputs["candidates"]:
            if candidate["faults"]:
                continue
            text = candidate["text"].strip() + trailing_newlines
            if not is_same_text(text, self._original_text):
                notes_by_text[text] = candidate["notes"]
        return _Rewrites(record.id, notes_by_text)

    def _check_rewrite_run(self, record: RunRecord) -> None:
        """Raise SetupError unless the run completed with at least one valid candidate."""
        if record.status != "completed":
            cause = record.error.message if record.error else ""
            raise SetupError(f"the rewriting run {record.id} is {record.status}: {cause}")
        candidates = record.outputs["candidates"]
        if all(candidate["faults"] for candidate in candidates):
            cause = "; ".join(candidates[0]["faults"])
            if candidates[0]["text"]:
                cause += "; a stronger model may do better"
            token_count = _sum_usage(self._usages).total_tokens
            raise SetupError(
                f"the run {record.id} produced no usable rewrite: {cause} ({token_count:,} tokens were used)"
            )

    async def _run_trial(self, builder: TrialBuilder, text: str, examples: list[Example]) -> _TrialBatch:
        """Run the node with the prompt `text` on each example. Raise SetupError unless most rows can be scored."""
        flow = self._inherit_configuration(builder.build_flow(text, self._get_node_model()))
        inputs = map(builder.build_inputs, examples)
        record = await self._batches.run(flow, inputs, read_paths=self._read_paths, on_error="interrupt")
        rows = await self._batches.list_rows(record.id, limit=len(examples))
        self._usages.append(record.usage)
        if record.status == "paused":  # An unfinished batch would never be pruned.
            await self._batches.cancel(record.id)
        if sum(map(_is_scorable, rows)) * 2 <= len(examples):
            cause = record.message or next((row.error.message for row in rows if row.error), record.status)
            raise SetupError(f"too few examples could be evaluated in the batch {record.id}: {cause}")
        return _TrialBatch(text, record.id, rows)

    def _get_node_model(self) -> ModelConfig:
        """Return the node's model without its fallbacks, so that every prompt is evaluated on the same model.

        If the model is a template that only a run can render, return the default model.
        """
        try:
            return ModelSelector(self._site.module.flow.models, None).list_candidates(self._field.node.model)[0]
        except UnrenderedModelError:
            return ModelConfig()

    def _inherit_configuration(self, flow: Flow, **extra_models: ModelConfig) -> Flow:
        """Return `flow` with the providers, models and location of the user's flow, so that it finds the same keys."""
        user_flow = self._site.module.flow
        models = {**user_flow.models, **extra_models}
        configured_flow = flow.model_copy(update={"providers": user_flow.providers, "models": models}).mark_internal()
        return configured_flow.set_source(Document(file=user_flow.document.file), user_flow.directory)

    def _describe_prompt_context(self) -> str:
        """Describe the prompt's role, the node's other prompt and its response schema, for the rewriting model."""
        node = self._field.node
        if self._field.key == "system":
            lines = ["This is the system prompt."]
            if isinstance(node.prompt, str):
                lines.append(f"It goes with this user message, which stays: {node.prompt}")
        else:
            lines = ["This is the user message."]
            if isinstance(node.system, str):
                lines.append(f"It goes with this system prompt, which stays: {node.system}")
        if schema := node.get_response_schema(self._site):
            lines.append(f"The answer is held to this JSON Schema: {json.dumps(schema, ensure_ascii=False)}")
        return "\n".join(lines)

    def _build_result(self, rewrites: _Rewrites, proposed_text: str | None, trials: list[Trial]) -> Optimisation:
        result = Optimisation(
            original=self._original_text,
            text=proposed_text,
            usage=_sum_usage(self._usages),
            run=rewrites.run_id,
            trials=trials,
        )
        if proposed_text is not None:
            result.difference = format_diff(self._original_text, proposed_text, "now", "proposed")
            result.notes = rewrites.notes_by_text[proposed_text]
        return result


def _is_scorable(row: BatchRow) -> bool:
    return row.outputs is not None or (row.error is not None and row.error.type in _WRONG_ANSWER_ERROR_TYPES)


def _is_correct(example: Example, row: BatchRow) -> bool:
    return row.outputs is not None and example.is_correct(row.outputs)


def _score_trials(examples: list[Example], batches: list[_TrialBatch]) -> list[Trial]:
    """Count the correct answers of each batch. An example that any batch could not score is excluded from all."""
    indexes = [index for index in range(len(examples)) if all(_is_scorable(batch.rows[index]) for batch in batches)]
    trials = []
    for batch in batches:
        correct_count = sum(_is_correct(examples[index], batch.rows[index]) for index in indexes)
        trials.append(Trial(text=batch.text, batch=batch.batch_id, rows=len(indexes), correct=correct_count))
    return trials


def _build_feedback(examples: list[Example], rows: list[BatchRow]) -> list[Any]:
    """Return the examples and answers that the rewriting model receives, incorrect answers first."""
    results = [(example, row) for example, row in zip(examples, rows, strict=True) if _is_scorable(row)]
    results.sort(key=lambda result: _is_correct(*result))
    feedback = []
    for example, row in results[:_MAX_FEEDBACK_EXAMPLES]:
        answer = get_answer(row.outputs) if row.outputs else "no valid answer"
        feedback.append(_truncate_values({"given": example.inputs, **example.expected, "answer": answer}))
    return feedback


def _truncate_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _truncate_values(item) for key, item in value.items()}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return value if len(text) <= _MAX_FEEDBACK_VALUE_LENGTH else f"{text[:_MAX_FEEDBACK_VALUE_LENGTH]}…"


def _sum_usage(usages: list[Usage]) -> Usage:
    """Return the total usage. Its cost is None if any cost is unknown."""
    totals = {}
    for name in Usage.model_fields:
        values = [getattr(usage, name) for usage in usages]
        totals[name] = None if None in values else sum(values)
    return Usage.model_validate(totals)
