"""Races a few vtrees against each other, since no one shape suits all rules.

Effort is counted in `Diagram.work` and never by the clock, so the winner is the same in every run.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sof_jax.compilers import nnf, sat, vtree
from sof_jax.compilers.diagram import Diagram, Problem
from sof_jax.compilers.translation import conjuncts, linear_form
from sof_jax.logic import algebra
from sof_jax.logic import formula as f
from sof_jax.logic.formula import Formula
from sof_jax.logic.rules import Rules

_LEVEL_COST = 4  # One more level slows evaluation about as much as this many more operations.
_NEGLIGIBLE_COST = 300  # Below this, the time to evaluate a circuit is mostly overhead.
_LEAST_WORK = 20_000  # Some hundredths of a second.
_MOST_SPARE_WORK = 300_000  # For each rival, once a circuit is in hand.
_MOST_TO_MINIMIZE = 6_000


class _Result(NamedTuple):
    cost: int
    circuit: nnf.Nnf
    diagram: Diagram


def smallest_circuit(rules: Rules) -> nnf.Nnf:
    formulas = conjuncts(each for rule in rules.rules for each in rule.instances)
    if algebra.FALSE in formulas:
        raise sat.conflict(rules)
    if not formulas:
        return nnf.NnfBuilder(rules.variables).finish(nnf.TRUE)

    problem = _pose(rules, formulas)
    entrants = _entrants(problem)
    favourite = next(entrants)
    budget = _LEAST_WORK + 50 * sum(map(len, problem.scopes))
    if not favourite.advance(budget) and (forced := sat.forced_values(rules, formulas)):
        facts = [f.Is(name, frozenset({value})) for name, value in forced.items()]
        rest = conjuncts(algebra.substitute(each, forced, rules.domains) for each in formulas)
        problem = _pose(rules, [*facts, *rest])
        entrants = _entrants(problem)
        favourite = next(entrants)

    # No circuit is much smaller than a few operations for each value that it mentions.
    values = sum(rules.domains[name].size for name in vtree.appearance(problem.scopes))
    good_enough = max(_NEGLIGIBLE_COST, 3 * values)
    results = [_export(rules, favourite)] if favourite.advance(budget) else []
    if results and results[0].cost <= good_enough:
        return results[0].circuit

    diagrams = [favourite, *entrants]
    while not (winner := next((each for each in diagrams if each.advance(budget)), None)):
        budget *= 1.5
    results = results or [_export(rules, winner)]
    spare = min(_LEAST_WORK + 2 * winner.work, _MOST_SPARE_WORK)
    results += [_export(rules, d) for d in diagrams if d is not winner and d.advance(spare)]
    best = min(results, key=lambda result: result.cost)
    if good_enough < best.cost < _MOST_TO_MINIMIZE and best.diagram.minimize():
        best = min(best, _export(rules, best.diagram), key=lambda result: result.cost)
    return best.circuit


def _pose(rules: Rules, formulas: list[Formula]) -> Problem:
    return Problem(rules, formulas, [_scope(each) for each in formulas])


def _scope(formula: Formula) -> list[str]:
    """The formula's variables. Those of a sum go by weight, which lines up digits by place."""
    names = algebra.scope(formula)
    if isinstance(formula, f.Compare):
        addends, _ = linear_form(formula.left, formula.right)
        return vtree.appearance([*(algebra.scope(term) for _, term in addends), names])
    return names


def _entrants(problem: Problem) -> Iterator[Diagram]:
    """One diagram for each vtree worth a try, the likeliest first."""
    trees = [vtree.by_elimination(problem.scopes)]
    yield Diagram(problem, trees[0])
    appearing = vtree.appearance(problem.scopes)
    declared = list(filter(set(appearing).__contains__, problem.rules.domains))
    for tree in vtree.linear(declared), vtree.linear(appearing), vtree.balanced(declared):
        if tree not in trees:
            trees.append(tree)
            yield Diagram(problem, tree)


def _export(rules: Rules, diagram: Diagram) -> _Result:
    builder = nnf.NnfBuilder(rules.variables)
    circuit = builder.finish(diagram.export(builder))
    if circuit.root == nnf.FALSE:
        raise sat.conflict(rules)
    depths = [0] * (nnf.FIRST_SLOT + rules.variables.num_slots)
    for _, inputs in circuit.gates:
        depths.append(max(map(depths.__getitem__, inputs)) + (len(inputs) - 1).bit_length())
    operations = sum(len(inputs) - 1 for _, inputs in circuit.gates)
    return _Result(operations + _LEVEL_COST * depths[circuit.root], circuit, diagram)
