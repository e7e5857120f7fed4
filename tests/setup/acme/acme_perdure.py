"""A third-party plugin, identical to the example in docs/extending.md."""

from typing import Literal

from perdure import Node, StepError
from perdure_activities.models.openai_chat import OpenAIChat


class Append(Node):
    """Appends a line to a file."""

    runner = __name__
    templated = ("line",)
    gives = ("size",)

    type: Literal["append"] = "append"
    path: str
    """The path of the file, relative to the flow's directory."""
    line: str
    """The text to append."""


async def run(node, step):
    try:
        with (step.folder / node.path).open("a", encoding="utf-8") as file:
            file.write(step.text("line") + "\n")
            return {"size": file.tell()}
    except OSError as error:
        raise StepError("unavailable", f"cannot write {node.path}: {error.strerror}") from None


class Acme(OpenAIChat):
    def body(self):
        return {**super().body(), "tenant": "acme"}


PROVIDER = {
    "protocol": "acme",
    "base_url": "https://llm.acme.example/v1",
    "base_url_env": "ACME_BASE_URL",
    "api_key_env": "ACME_API_KEY",
}
