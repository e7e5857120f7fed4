"""One module per command. The module's name is the command's name, and adding a module adds a command.

Each module defines `command`: a function, or a `Typer` if it has subcommands. A parameter's name is the option's name
unless its `Option` gives one. `--help` imports every module, so their imports of the engine must be `lazy`.
"""
