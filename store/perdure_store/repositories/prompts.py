"""`PromptRepository`: the saved versions of prompts, and the user's prompt templates."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, select

from perdure_store.database import Database
from perdure_store.schema import build_upsert, prompt_templates, prompt_versions


@dataclass(frozen=True)
class StoredPromptVersion:
    number: int
    created: float
    text: str
    description: str
    actor: str | None = None


@dataclass(frozen=True)
class StoredPromptTemplate:
    name: str
    text: str
    description: str


class PromptRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add_version(
        self, flow: str, prompt: str, text: str, description: str, actor: str | None = None
    ) -> StoredPromptVersion:
        """Save `text` as the next version of a flow's `prompt`."""
        created = time.time()
        body = self._database.encode_json({"text": text, "description": description, "actor": actor})
        row = {"flow": flow, "prompt": prompt, "created": created, "body": body}
        is_same_prompt = (prompt_versions.c.flow == flow) & (prompt_versions.c.prompt == prompt)
        inserted_number = select(prompt_versions.c.number).where(is_same_prompt, prompt_versions.c.created == created)

        def insert_version(connection: Connection) -> int:
            # Another process may take the next number first.
            while (number := connection.scalar(inserted_number)) is None:
                last_number = connection.scalar(select(func.max(prompt_versions.c.number)).where(is_same_prompt))
                connection.execute(build_upsert(prompt_versions), {**row, "number": (last_number or 0) + 1})
            return int(number)

        return StoredPromptVersion(await self._database.transact(insert_version), created, text, description, actor)

    async def has_versions(self) -> bool:
        """Return whether any prompt of any flow has a saved version."""
        return await self._database.fetch_one(select(prompt_versions.c.number).limit(1)) is not None

    async def list_versions(self, flow: str) -> dict[str, list[StoredPromptVersion]]:
        """Return the versions of each of the flow's prompts, oldest first."""
        query = select(prompt_versions).where(prompt_versions.c.flow == flow).order_by(prompt_versions.c.number)
        versions_by_prompt: dict[str, list[StoredPromptVersion]] = {}
        for row in await self._database.fetch_all(query):
            version = StoredPromptVersion(row.number, row.created, **self._database.decode_json(row.body))
            versions_by_prompt.setdefault(row.prompt, []).append(version)
        return versions_by_prompt

    async def add_template(self, name: str, text: str, description: str) -> bool:
        """Save a template. Return False if `name` exists."""
        row = {"name": name, "body": self._database.encode_json({"text": text, "description": description})}
        statement = build_upsert(prompt_templates)
        return bool(await self._database.transact(lambda connection: connection.execute(statement, row).rowcount))

    async def list_templates(self) -> list[StoredPromptTemplate]:
        rows = await self._database.fetch_all(select(prompt_templates).order_by(prompt_templates.c.name))
        return [StoredPromptTemplate(row.name, **self._database.decode_json(row.body)) for row in rows]

    async def delete_template(self, name: str) -> None:
        await self._database.write([(delete(prompt_templates).where(prompt_templates.c.name == name), {})])
