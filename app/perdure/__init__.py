"""LLM workflows that finish.

import perdure

record = perdure.run("triage.yaml", {"ticket": "I was charged twice"})
print(record.outputs)
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure._exports import *  # noqa: F403
    from perdure_flow.nodes import *  # noqa: F403
else:
    # The exports are imported on first use, so that each CLI command imports only the modules that it needs.
    def __getattr__(name: str) -> object:
        if name != "__all__" and (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            raise AttributeError(name)
        return getattr(import_module("perdure._exports"), name)

    def __dir__() -> list[str]:
        return list(import_module("perdure._exports").__all__)
