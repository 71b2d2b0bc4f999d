"""Which rows break which rules, where some of their labels may be unknown."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from sof_jax.cli import output
from sof_jax.cli.blocks import by_rows
from sof_jax.constraints.base import Constraint
from sof_jax.logic.evaluation import count_broken
from sof_jax.logic.rules import Rules
from sof_jax.logic.variables import NO_VALUE

_EXAMPLES = 5
_ENTRIES_PER_BLOCK = 1 << 24


class Breaches(NamedTuple):
    """The outcome of checking rows against rules."""

    rows: np.ndarray  # [rows]: whether the row cannot be made to obey the rules
    counts: np.ndarray  # [rules]: how many rows break each
    examples: dict[int, list[int]]  # From a broken rule's index to the first rows that break it.

    def worst_first(self) -> list[int]:
        return sorted(self.examples, key=lambda rule: (-self.counts[rule], rule))


def find_breaches(rules: Rules, circuit: Constraint | None, labels: np.ndarray) -> Breaches:
    """An unknown label breaks nothing.

    Only with the circuit are rows found that break no rule alone, but cannot obey them all. Rules
    with hidden variables have no meaning alone, so they need the circuit and get no counts.
    """
    rows, counts = np.zeros(len(labels), bool), np.zeros(len(rules), int)
    examples: dict[int, list[int]] = {}
    by_circuit_only = circuit is not None and len(rules.hidden) > 0
    size = max(1, _ENTRIES_PER_BLOCK // (len(rules.variables) + _num_instances(rules)))
    for start in range(0, 0 if by_circuit_only else len(labels), size):
        broken = count_broken(rules, labels[start : start + size], unknown_breaks=False) > 0
        rows[start : start + size] = broken.any(1)
        counts += broken.sum(0)
        for rule in np.flatnonzero(broken.any(0)).tolist():
            found = start + np.flatnonzero(broken[:, rule])[:_EXAMPLES]
            examples[rule] = [*examples.get(rule, []), *found.tolist()][:_EXAMPLES]
    if circuit is not None:
        known = labels != NO_VALUE
        unsettled = ~rows & known.any(1) & (~known.all(1) | by_circuit_only)
        if unsettled.any():
            rows[unsettled] = ~can_hold(circuit, labels[unsettled])
    return Breaches(rows, counts, examples)


def can_hold(circuit: Constraint, labels: np.ndarray) -> np.ndarray:
    """Whether each row's unknown labels can be filled in so that it obeys the rules."""
    return by_rows(lambda rows: _can_hold(circuit, rows), labels)


def describe(rules: Rules, breaches: Breaches, numbers: np.ndarray, limit: int) -> str:
    """A table of the broken rules. `numbers` are the rows' places in their file."""
    lines = [
        [rules.names[rule], f"{breaches.counts[rule]:,}", output.some(numbers[rows].tolist())]
        for rule in breaches.worst_first()
        for rows in [breaches.examples[rule]]
    ]
    if not lines:
        return f"  Data rows {output.some(numbers[breaches.rows].tolist(), _EXAMPLES)}"
    return output.columns(["rule", "rows", "first data rows"], lines, "<><", limit)


def _num_instances(rules: Rules) -> int:
    return sum(len(rule.instances) for rule in rules.rules)


@jax.jit
def _can_hold(circuit: Constraint, labels: Array) -> Array:
    return circuit.clamp(labels, labels != NO_VALUE).satisfiable
