"""What is known of a circuit's models before any logit arrives: how many, where, and which."""

import math
import operator
from fractions import Fraction
from functools import reduce

import numpy as np

from sof_jax.compilers.nnf import FIRST_SLOT, Nnf


def count(nnf: Nnf, allowed: np.ndarray) -> int:
    """The exact number of models that take only the `allowed` slots."""
    owners = nnf.variables.slot_owners
    choices = np.bincount(owners, allowed).astype(int).tolist()
    if 0 in choices:
        return 0
    leaves = (Fraction(int(ok), choices[i]) for i, ok in zip(owners, allowed, strict=True))
    shares = dict(enumerate([Fraction(0), Fraction(1), *leaves]))
    for node, (is_or, inputs) in nnf.live_gates():
        shares[node] = reduce(operator.add if is_or else operator.mul, [shares[i] for i in inputs])
    return int(shares[nnf.root] * math.prod(choices))


def is_tautology(nnf: Nnf, log_count: float) -> bool:
    """Whether every assignment is a model. Only a close call takes the exact count."""
    sizes = nnf.variables.sizes.tolist()
    if log_count < np.log(sizes).sum() - 1e-3:
        return False
    return count(nnf, np.ones(nnf.variables.num_slots, bool)) == math.prod(sizes)


def uniform_moments(nnf: Nnf) -> tuple[float, np.ndarray]:
    """The log of the count, and the share of the models that take each slot.

    A share is exactly zero where no model takes the slot.
    """
    owners, sizes = nnf.variables.slot_owners, nnf.variables.sizes
    gates, padding = nnf.live_gates(), [0] * len(nnf.gates)
    values = [-math.inf, 0.0, *(-np.log(sizes[owners])).tolist(), *padding]
    fixed = [0, 0, *(1 << i for i in owners.tolist()), *padding]  # Variables that are never free.
    for node, (is_or, inputs) in gates:
        terms = [values[each] for each in inputs]
        if is_or:
            top = max(terms)
            values[node] = top + math.log(sum([math.exp(term - top) for term in terms]))
        else:
            values[node] = sum(terms)
        fixed[node] = reduce(operator.and_ if is_or else operator.or_, [fixed[i] for i in inputs])

    flows = [0.0] * len(values)
    flows[nnf.root] = 1.0
    for node, (is_or, inputs) in reversed(gates):
        flow, value = flows[node], values[node]
        for each in inputs:
            flows[each] += flow * math.exp(values[each] - value) if is_or else flow
    reached = np.array(flows[FIRST_SLOT : nnf.first_gate])
    free = np.maximum(1 - np.bincount(owners, reached), 1e-30)
    free[_bits([fixed[nnf.root]], len(sizes))[0]] = 0
    return values[nnf.root] + float(np.log(sizes).sum()), reached + (free / sizes)[owners]


def list_models(nnf: Nnf) -> np.ndarray:
    """Every model, as value indices `[models, variables]`. Call it only where they are few."""
    variables = nnf.variables
    uses = nnf.uses()
    # Each node's partial models, as bit sets of slots.
    partial = dict(enumerate([[], [0], *([1 << slot] for slot in range(variables.num_slots))]))
    for node, (is_or, inputs) in nnf.live_gates():
        parts = sorted([partial[each] for each in inputs], key=len)
        if is_or:
            partial[node] = [model for part in parts for model in part]
        else:
            partial[node] = reduce(lambda xs, ys: [x | y for x in xs for y in ys], parts)
        for each in inputs:
            uses[each] -= 1
            if not uses[each]:
                del partial[each]

    rows, slots = np.nonzero(_bits(partial[nnf.root], variables.num_slots))
    indices = np.zeros((len(partial[nnf.root]), len(variables)), np.int32)
    radices = np.tile(variables.sizes, (len(indices), 1))
    indices[rows, variables.slot_owners[slots]] = variables.slot_indices[slots]
    radices[rows, variables.slot_owners[slots]] = 1

    # The completions of a partial model count through its free variables in mixed radix.
    strides = np.cumprod(radices, axis=1, dtype=np.int32) // radices
    completions = radices.prod(axis=1)
    source = np.repeat(np.arange(len(indices)), completions)
    ranks = np.arange(len(source)) - (np.cumsum(completions) - completions)[source]
    return indices[source] + ranks.astype(np.int32)[:, None] // strides[source] % radices[source]


def _bits(numbers: list[int], width: int) -> np.ndarray:
    packed = b"".join(number.to_bytes(-(-width // 8), "little") for number in numbers)
    table = np.frombuffer(packed, np.uint8).reshape(len(numbers), -1)
    return np.unpackbits(table, axis=1, count=width, bitorder="little").view(bool)
