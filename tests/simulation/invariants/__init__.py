"""Perdure's promises, as checks of a scenario's evidence."""

from dataclasses import dataclass

from simulation.invariants import durability, recovery, reuse
from simulation.invariants.registry import INVARIANTS

__all__ = ["INVARIANTS", "durability", "find_violations", "recovery", "reuse"]


@dataclass(frozen=True)
class Violation:
    invariant: str
    message: str


def find_violations(evidence):
    return [Violation(name, message) for name, check in INVARIANTS.items() for message in check(evidence)]
