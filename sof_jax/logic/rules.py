"""A set of named rules over declared variables."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sof_jax.logic.formula import Formula
from sof_jax.logic.variables import Variables


@dataclass(frozen=True, slots=True)
class Rule:
    """One constraint. A leading finite `forall` gives it many instances, and all must hold."""

    name: str
    instances: tuple[Formula, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Rules:
    """Rules over `variables`, and over `hidden` helpers that are projected out."""

    variables: Variables
    rules: tuple[Rule, ...]
    hidden: Variables = Variables()

    def __len__(self) -> int:
        return len(self.rules)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(rule.name for rule in self.rules)

    def broken(self, assignments: Any) -> Any:
        """How many instances of each rule the assignments break: `[..., len(self)]`."""
        from sof_jax.logic.evaluation import count_broken

        return count_broken(self, assignments)
