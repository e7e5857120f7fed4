"""Access control for daemons that have no authentication of their own: Temporal's dev server and Ollama.

`python -m perdure_worker.guard` forks a guard process and then executes the daemon. The guard approves each TCP
connection before the daemon can read from it (`connection_filter`), and serves the daemon's HTTP port to its owner
(`proxy`). The package imports only the standard library, so that it starts quickly and stays small.

Do not move or rename this package: a running guard, possibly of an earlier release, is recognised by this module path
on its command line.
"""

LOOPBACK = "127.0.0.1"
COOKIE_PREFIX = "perdure-temporal-"
CONFIG_VARIABLE = "PERDURE_GUARD_CONFIG"
"""Contains JSON. Other accounts can read a process's arguments, but not its environment."""
