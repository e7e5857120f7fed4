"""`FileService`: the client's operations on file values."""

from perdure_flow.conversation.messages import File
from perdure_flow.errors import NotFound, StepError
from perdure_flow.truncation import truncate_for_message
from perdure_store.store import Store
lazy from perdure_flow.definition.inputs import create_file_value


class FileService:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def add_file(self, content: bytes, name: str, media_type: str | None = None) -> File:
        """Store `content`, and return the file value to pass as a file input."""
        packer = self._store.blobs.create_packer()
        packer.add_bytes(content)
        await packer.commit()
        return create_file_value(content, name, media_type)

    async def read_file(self, file: File | str) -> bytes:
        """Return the content of a stored file. `file` is a file value or its `sha256` digest."""
        digest = file if isinstance(file, str) else file["sha256"]
        try:
            return await self._store.blobs.read_bytes(digest)
        except StepError:
            raise NotFound(f"there is no such file in the store: {truncate_for_message(digest)!r}") from None
