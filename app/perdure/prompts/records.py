"""The records that describe prompts, their versions, templates and optimisations."""

from datetime import datetime

from perdure.records import Record, Usage


class PromptRecord(Record):
    name: str
    """The node's path, followed by `.system` or `.prompt`."""
    text: str | None
    """Null if the node has no such prompt."""
    file: str | None = None
    """The path of the prompt's own file, if it has one, relative to the flow's directory."""
    version: int | None = None
    """The number of the saved version that has this text."""
    versions: int = 0
    """The number of saved versions."""


class PromptVersion(Record):
    number: int
    text: str
    description: str
    created: datetime
    actor: str | None = None
    """Who saved the version. It is null for a text that was kept because it was replaced."""


class PromptTemplate(Record):
    name: str
    description: str
    text: str
    blanks: list[str]
    """The names of the placeholders, which are written `[[name]]` in the text."""
    builtin: bool = False


class Trial(Record):
    """One prompt's score on the held-out examples, which the rewriting model did not receive."""

    text: str
    correct: int
    rows: int
    batch: str


class Optimisation(Record):
    original: str
    text: str | None
    """The proposed prompt; null if no candidate is better than the original."""
    difference: str = ""
    """A unified diff from the original to the proposed prompt."""
    notes: str = ""
    """The model's description of its changes."""
    usage: Usage
    """The total usage of the optimisation, including the trials."""
    run: str
    """The id of the run that wrote the candidates."""
    trials: list[Trial] = []
    """With examples: the trial of the original prompt, followed by that of each candidate."""
