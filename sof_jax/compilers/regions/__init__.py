"""From formulas over the reals to tables."""

from sof_jax.compilers.regions.tables import Decomposed, Enclosed
from sof_jax.logic.rules import Rules


def describe(rules: Rules) -> Decomposed | Enclosed:
    """The function for the worker to run. Only there does it load z3 and flint."""
    from sof_jax.compilers.regions.routes import choose_route

    return choose_route(rules)
