"""The invariants by name. Each is a check of a scenario's evidence that yields one message for each violation."""

INVARIANTS = {}


def register_invariant(check):
    INVARIANTS[check.__name__.removeprefix("check_")] = check
    return check
