"""Compiles discrete rules to a circuit."""

from __future__ import annotations

import math

from sof_jax.compilers import nnf, vtree, worker
from sof_jax.compilers.diagram import Diagram, Problem
from sof_jax.compilers.translation import conjuncts
from sof_jax.logic import algebra
from sof_jax.logic.rules import Rules


def compile_rules(rules: Rules, time_limit: float) -> nnf.Nnf:
    return worker.run(_compile, rules, time_limit=time_limit)


def _compile(rules: Rules) -> nnf.Nnf:
    from sof_jax.compilers import sat

    formulas = conjuncts(each for rule in rules.rules for each in rule.instances)
    builder = nnf.NnfBuilder(rules.variables)
    if algebra.FALSE in formulas:
        raise sat.conflict(rules)
    if not formulas:
        return builder.finish(nnf.TRUE)
    problem = Problem(rules, formulas, [algebra.scope(each) for each in formulas])
    diagram = Diagram(problem, vtree.by_elimination(problem.scopes))
    diagram.advance(math.inf)
    if (root := diagram.export(builder)) == nnf.FALSE:
        raise sat.conflict(rules)
    return builder.finish(root)
