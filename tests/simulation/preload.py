"""Imported by the fork server only. It does the imports once, so that no command repeats them."""

import gc
import signal
from importlib import import_module

COMMANDS = ["approve", "batch", "cancel", "pause", "reject", "rerun", "resume", "retry", "run", "skip"]
MODULES = ["support.preload", "perdure.cli.approval_prompt", "perdure.cli.inputs"]

for module_name in [*MODULES, *(f"perdure.cli.commands.{command}" for command in COMMANDS)]:
    import_module(module_name)
gc.freeze()
# A command that gets SIGINT before it has opened its log must not print a traceback.
signal.signal(signal.SIGINT, signal.SIG_DFL)
