"""`PromptHistory`: the saved versions of one flow's prompts."""

import asyncio
import math
import os
from typing import Self

from perdure.access.actors import get_actor, record_attempt
from perdure.prompts.file_edits import plan_prompt_edit, validate_prompt_text
from perdure.prompts.prompt_fields import PromptField
from perdure.prompts.records import PromptRecord, PromptVersion
from perdure.prompts.texts import is_same_text, is_valid_unicode
from perdure_flow.errors import NotFound, UsageError
from perdure_store.store import Store

MAX_DESCRIPTION_LENGTH = 2000


def validate_description(description: str) -> None:
    if len(description) > MAX_DESCRIPTION_LENGTH or not is_valid_unicode(description):
        raise UsageError(f"description must be valid Unicode text of at most {MAX_DESCRIPTION_LENGTH:,} characters")


class PromptHistory:
    def __init__(self, store: Store, versions_by_prompt: dict[str, list[PromptVersion]]) -> None:
        self._store = store
        self._versions_by_prompt = versions_by_prompt

    @classmethod
    async def load(cls, store: Store, flow_name: str) -> Self:
        stored_versions = await store.prompts.list_versions(flow_name)
        versions_by_prompt = {
            name: [PromptVersion(**vars(version)) for version in versions] for name, versions in stored_versions.items()
        }
        return cls(store, versions_by_prompt)

    def list_versions(self, field: PromptField) -> list[PromptVersion]:
        return self._versions_by_prompt.setdefault(field.name, [])

    def get_version(self, field: PromptField, number: int | None) -> PromptVersion:
        """Return the version `number`, or the latest version if it is None. Raise NotFound if there is none."""
        versions = self.list_versions(field)
        if not versions:
            raise NotFound(f"{field.name} has no saved versions")
        if number is None:
            return versions[-1]
        if not 1 <= number <= len(versions):
            raise NotFound(f"{field.name} has no version {number}; its latest version is {len(versions)}")
        return versions[number - 1]

    def build_record(self, field: PromptField, as_of: float = math.inf) -> PromptRecord:
        """Describe a prompt, with the version that had its text at the Unix time `as_of`."""
        version = self._find_version(field, field.text, as_of)
        return PromptRecord(
            name=field.name,
            text=field.text,
            file=os.path.relpath(field.prompt_file.path, field.flow.directory) if field.prompt_file else None,
            version=version.number if version else None,
            versions=len(self.list_versions(field)),
        )

    async def save_version(self, field: PromptField, text: str, description: str) -> PromptVersion:
        """Save `text` as a new version. If a version has this text, return it unless `description` is a new one."""
        if text != field.text:
            validate_prompt_text(text)
        validate_description(description)
        existing_version = self._find_version(field, text)
        if existing_version is not None and description in ("", existing_version.description):
            return existing_version
        return await self._add_version(field, text, description, get_actor())

    async def write_text(
        self, field: PromptField, text: str, description: str, *, restored_number: int | None = None
    ) -> PromptVersion:
        """Write `text` to the prompt's file and save it as a version. The replaced text is saved first."""
        validate_description(description)
        if text != field.text:
            edit = await asyncio.to_thread(plan_prompt_edit, field, text)
            if field.text and self._find_version(field, field.text) is None:
                await self._add_version(field, field.text, "Kept when it was replaced", None)
            async with record_attempt(
                self._store, "edit_prompt", field.flow.name, field.name, restored_version=restored_number
            ):
                await asyncio.to_thread(edit.apply)
        return await self.save_version(field, text, description)

    async def _add_version(self, field: PromptField, text: str, description: str, actor: str | None) -> PromptVersion:
        stored_version = await self._store.prompts.add_version(field.flow.name, field.name, text, description, actor)
        version = PromptVersion(**vars(stored_version))
        self.list_versions(field).append(version)
        return version

    def _find_version(self, field: PromptField, text: str | None, as_of: float = math.inf) -> PromptVersion | None:
        """Return the latest version with `text` that was saved by the time `as_of`, or else the first saved later."""
        matches = [version for version in self.list_versions(field) if is_same_text(version.text, text)]
        for version in reversed(matches):
            if version.created.timestamp() <= as_of:
                return version
        return matches[0] if matches else None
