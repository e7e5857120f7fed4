"""Finding the Python scripts that a command names."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

_SHELL_WORD = re.compile(r"""[^\s'";&|()<>`=]+""")


def list_scripts(command: Sequence[object], shell_script: str | None = None, cwd: str | None = None) -> list[str]:
    """Return each `FILE.py` and each `-m MODULE` of `command` or `shell_script`, joined to `cwd`."""
    words = ["", *map(str, command), *_SHELL_WORD.findall(shell_script or "")]
    return [
        os.path.join(cwd or "", word)
        for previous_word, word in pairwise(words)
        if (word.endswith(".py") or previous_word == "-m") and "\0" not in f"{cwd}{word}"
    ]
