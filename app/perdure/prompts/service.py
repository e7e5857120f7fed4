"""`PromptService`: the client's operations on prompt versions, templates and optimisation.

A prompt's name is the path of its node, such as `draft` or `each.draft`. Append `.system` for the system prompt.
"""

import asyncio
from collections.abc import Mapping

from perdure.access.actors import record_action, record_attempt
from perdure.batches.service import BatchService
from perdure.runs.reader import RunReader
from perdure.runs.service import RunService
from perdure_flow.errors import Conflict, NotFound, UsageError, format_suggestion
from perdure_flow.truncation import truncate_for_message
from perdure_store.store import Store
lazy from perdure.prompts import template_library
lazy from perdure.prompts.examples import Examples
lazy from perdure.prompts.file_edits import validate_prompt_text
lazy from perdure.prompts.optimizer import PromptOptimizer
lazy from perdure.prompts.prompt_fields import PromptField, find_prompt_field, iter_prompt_fields, reload_flow
lazy from perdure.prompts.records import Optimisation, PromptRecord, PromptTemplate, PromptVersion
lazy from perdure.prompts.texts import format_diff
lazy from perdure.prompts.versions import PromptHistory, validate_description
lazy from perdure_flow.compiler.compiler import FlowSource


class PromptService:
    def __init__(self, store: Store, run_reader: RunReader, runs: RunService, batches: BatchService) -> None:
        self._store = store
        self._run_reader = run_reader
        self._runs = runs
        self._batches = batches

    async def list_prompts(self, flow: FlowSource) -> list[PromptRecord]:
        """Return both prompts of every `llm` node in the flow's file, each with the saved version that has its text."""
        current_flow = await asyncio.to_thread(reload_flow, flow)
        history = await PromptHistory.load(self._store, current_flow.name)
        return [history.build_record(field) for field in iter_prompt_fields(current_flow)]

    async def list_run_prompts(self, id: str, *, saved_only: bool = False) -> list[PromptRecord]:
        """Return the prompts that a run was started with, each with its version.

        The prompts of a subflow are named `FILE#NAME`. With `saved_only`, omit prompts that have no saved versions.
        """
        run = await self._run_reader.get_run(id)
        if saved_only and not await self._store.prompts.has_versions():
            return []  # Compiling the flow would double the duration of `perdure show`.
        compiled_flow = await self._runs.get_compiled_flow(id)
        records = []
        for module in compiled_flow.program.modules.values():
            history = await PromptHistory.load(self._store, module.flow.name)
            for field in iter_prompt_fields(module.flow):
                if field.text:
                    record = history.build_record(field, as_of=run.created)
                    records.append(record.model_copy(update={"name": module.get_node_ref(record.name)}))
        return [record for record in records if record.versions or not saved_only]

    async def list_versions(self, flow: FlowSource, name: str) -> list[PromptVersion]:
        """Return the saved versions of the prompt `name`, oldest first."""
        field, history = await self._load_prompt(flow, name)
        return history.list_versions(field)

    async def get_text(self, flow: FlowSource, name: str, version: int | None = None) -> str:
        """Return the text of a saved `version` of the prompt, or by default its current text."""
        field, history = await self._load_prompt(flow, name)
        return field.require_text() if version is None else history.get_version(field, version).text

    async def save_version(
        self, flow: FlowSource, name: str, description: str = "", *, text: str | None = None
    ) -> PromptVersion:
        """Save `text`, or by default the prompt's current text, as a version. The flow's file does not change."""
        field, history = await self._load_prompt(flow, name)
        return await history.save_version(field, field.require_text() if text is None else text, description)

    async def compare_versions(
        self, flow: FlowSource, name: str, old: int | None = None, new: int | None = None
    ) -> str:
        """Return a unified diff from version `old` (by default the latest) to `new` (by default the current text)."""
        field, history = await self._load_prompt(flow, name)
        old_version = history.get_version(field, old)
        old_label = f"version {old_version.number}"
        if new is None:
            return format_diff(old_version.text, field.text or "", old_label, "now")
        return format_diff(old_version.text, history.get_version(field, new).text, old_label, f"version {new}")

    async def set_text(
        self, flow: FlowSource, name: str, text: str, description: str = "", *, replacing: str | None = None
    ) -> PromptVersion:
        """Write `text` to the flow's file, or to the prompt's own file. Save both the old and the new text as versions.

        With `replacing`, raise Conflict unless that is still the prompt's text.
        """
        field, history = await self._load_prompt(flow, name)
        if replacing is not None and replacing != (field.text or ""):
            raise Conflict(f"{field.name} has changed since it was read")
        return await history.write_text(field, text, description)

    async def restore_version(self, flow: FlowSource, name: str, version: int) -> PromptVersion:
        """Write a saved version back to the file, and change nothing else. Save the replaced text as a version."""
        field, history = await self._load_prompt(flow, name)
        restored_version = history.get_version(field, version)
        await history.write_text(field, restored_version.text, "", restored_number=version)
        return restored_version

    async def optimize(
        self,
        flow: FlowSource,
        name: str,
        *,
        goal: str = "",
        model: str | None = None,
        examples: Examples | None = None,
        candidates: int = 3,
        read_paths: bool = True,
    ) -> Optimisation:
        """Have `model`, or by default the node's model, rewrite a prompt. Call `set_prompt` to apply the result.

        With `examples`, which is a table's path or a list of rows, evaluate several `candidates`, and propose the best
        only if it scores higher than the current prompt.
        """
        field = await asyncio.to_thread(find_prompt_field, flow, name)
        optimizer = PromptOptimizer(self._runs, self._batches, field, read_paths=read_paths)
        if examples is None:
            return await optimizer.rewrite_once(goal, model)
        return await optimizer.optimize_against_examples(examples, goal, model, candidates)

    async def list_templates(self) -> list[PromptTemplate]:
        """Return the built-in templates, followed by the saved ones."""
        saved_templates = [
            template_library.create_template(template.name, template.text, template.description)
            for template in await self._store.prompts.list_templates()
        ]
        return template_library.load_builtin_templates() + saved_templates

    async def get_template(self, name: str) -> PromptTemplate:
        """Return the built-in or saved template `name`."""
        templates = {template.name: template for template in await self.list_templates()}
        if name not in templates:
            raise NotFound(f"there is no template {truncate_for_message(name)!r}{format_suggestion(name, templates)}")
        return templates[name]

    async def fill_template(self, name: str, values: Mapping[str, str]) -> str:
        """Return a template's text with each placeholder replaced by its value, to pass to `set_prompt`."""
        return template_library.fill_template(await self.get_template(name), values)

    async def save_template(self, name: str, text: str, description: str = "") -> PromptTemplate:
        """Save a new template. Raise Conflict if `name` is in use."""
        template_library.validate_template_name(name)
        validate_prompt_text(text)
        validate_description(description)
        is_builtin = any(template.name == name for template in template_library.load_builtin_templates())
        if is_builtin or not await self._store.prompts.add_template(name, text, description):
            raise Conflict(f"the template {name} already exists; choose another name")
        await record_action(self._store, "save_template", None, name)
        return template_library.create_template(name, text, description)

    async def delete_template(self, name: str) -> None:
        """Delete a saved template."""
        template = await self.get_template(name)
        if template.builtin:
            raise UsageError(f"the template {name} is built in, and cannot be deleted")
        async with record_attempt(self._store, "delete_template", None, name):
            await self._store.prompts.delete_template(name)

    async def _load_prompt(self, flow: FlowSource, name: str) -> tuple[PromptField, PromptHistory]:
        field = await asyncio.to_thread(find_prompt_field, flow, name)
        return field, await PromptHistory.load(self._store, field.flow.name)
