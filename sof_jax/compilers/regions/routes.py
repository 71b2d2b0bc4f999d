"""The steps from rules to a region, and the choice between its two forms."""

import contextlib

from sof_jax.compilers.regions import signs, solver
from sof_jax.compilers.regions.cells import Budget, TooComplex, decompose
from sof_jax.compilers.regions.elimination import eliminate
from sof_jax.compilers.regions.patches import TERMS, fit_patches
from sof_jax.compilers.regions.tables import Decomposed, Enclosed
from sof_jax.logic.rules import Rules


def choose_route(rules: Rules) -> Decomposed | Enclosed:
    """Cuts the rules' region into patches where that is cheap enough, and else boxes it in."""
    names = rules.variables.names
    quantified = signs.from_rules(rules)
    formula = signs.replace_quantifiers(quantified, eliminate)
    with contextlib.suppress(TooComplex):
        if len(names) in TERMS:
            budget = Budget()
            cells = decompose(formula, len(names), budget)
            if not cells:
                raise _no_volume(quantified)
            for cell in cells:
                for name, (low, high) in zip(names, cell, strict=True):
                    if not (low and high):
                        raise solver.unbounded(name, 1 if low else -1)
            patches, measures = fit_patches(cells, budget)
            return Decomposed(signs.to_gates(formula, measures.box), measures, patches)
    if (found := solver.enclose(formula, names)) is None:
        raise _no_volume(quantified)
    box, seeds = found
    return Enclosed(signs.to_gates(formula, box), box, seeds)


def _no_volume(formula: signs.Signs) -> ValueError:
    if not solver.satisfiable(solver.translate(formula), {}):
        return ValueError("The region is empty: no point satisfies all the rules. Relax one.")
    return ValueError(
        "The region has zero volume: points satisfy the rules, but only on a surface or less, "
        "to which every density gives probability 0. Widen an equality into two inequalities, "
        "substitute it away, or train on `sof.violations`."
    )
