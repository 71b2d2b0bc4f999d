"""What the region compiler returns, and the arithmetic that it shares with its callers."""

import functools
from typing import NamedTuple

import numpy as np


class Gates(NamedTuple):
    """A quantifier-free formula: polynomial signs, fed to gates that count their true inputs."""

    origin: np.ndarray  # [d]: the polynomials are in y = (x - origin) / scale.
    scale: np.ndarray  # [d]
    monomials: np.ndarray  # [monomials, degree]: the factors, as indices into (1, *y).
    coefficients: np.ndarray  # [monomials, atoms]
    strict: np.ndarray  # [atoms]: p < 0 where true, p <= 0 where false.
    from_atoms: np.ndarray  # [atoms, gates]: how many times each is an input of each gate.
    from_gates: np.ndarray  # [gates, gates]
    limits: np.ndarray  # [2, gates]: the least and most true inputs. Gate 0 is the formula.
    depth: int


class Measures(NamedTuple):
    """A region's size and place, and a fixed rule to integrate over it."""

    volume: float
    error: float
    box: np.ndarray  # [2, d]
    mean: np.ndarray  # [d]
    covariance: np.ndarray  # [d, d]
    nodes: np.ndarray  # [nodes, d], in an order that spreads the first few over the region.
    weights: np.ndarray  # [nodes]


class Decomposed(NamedTuple):
    """A region cut into patches.

    A patch maps t in the unit cube of d - 1 dimensions to a slice along the last axis. It holds
    d + 2 Chebyshev series in t: the slice's lower end, its length, and the map's Jacobian.
    """

    gates: Gates
    measures: Measures
    patches: np.ndarray  # [patches, *(terms,) * (d - 1), d + 2]


class Enclosed(NamedTuple):
    """A region too complex to cut up, with a box around it and some points well apart in it."""

    gates: Gates
    box: np.ndarray  # [2, d]
    seeds: np.ndarray  # [seeds, d]


def moments(nodes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of weighted points."""
    covariance = np.cov(nodes, rowvar=False, aweights=weights, ddof=0)
    return np.average(nodes, 0, weights), np.atleast_2d(covariance)


@functools.cache
def gauss_legendre(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2
