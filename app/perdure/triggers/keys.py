"""`TriggerKey`, which identifies a schedule or a webhook across edits, restarts and servers."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

_MAX_LABEL_LENGTH = 40
_DIGEST_LENGTH = 20


@dataclass(frozen=True)
class TriggerKey:
    scope: str
    """The shared task queue, or else the key of the served directory.

    Servers on one queue share their triggers, so that serving a new release from another path doubles no run.
    """
    flow: str
    name: str

    def __str__(self) -> str:
        return f"{self.scope}/{self.flow}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.rsplit("/", 2))

    def derive_run_id(self, event_id: str, label: str = "") -> str:
        """Return the id of the run for one event of the trigger. `label` is shown in it, as a scheduled time is."""
        digest = hashlib.sha256(f"{self}\n{event_id}".encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
        parts = (re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_") for part in (self.flow, self.name, label))
        return "-".join([*(part[:_MAX_LABEL_LENGTH] for part in parts if part), digest])
