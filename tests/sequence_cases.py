"""Small chains, with their models found by trying every assignment in plain Python."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import sof_jax as sof

BIO = ("O", "B-a", "I-a", "B-V", "I-V", "B-b")
BIOUL = ("I-a", "O", "B-a", "L-a", "U-a", "B-V", "L-V", "U-b")
RULES = """
    enum tag in {O, "B-a", "I-a"}
    bool capital
    int pos in 1..2
    tag == "B-a" -> capital and pos == 2
    tag == "I-a" -> capital or pos == 1
"""


def labelled_spans(tags, scheme):
    """The spans `(role, start, end)` that the tags spell, or None if they are ill-formed."""
    spans, position = [], 0
    while position < len(tags):
        (prefix, _, role), start = tags[position].partition("-"), position
        position += 1
        if prefix in "IL":
            return None
        if prefix == "B":
            while tags[position : position + 1] == [f"I-{role}"]:
                position += 1
            if scheme is BIOUL:
                if tags[position : position + 1] != [f"L-{role}"]:
                    return None
                position += 1
        if role:
            spans.append((role, start, position - 1))
    return spans


class Case(NamedTuple):
    make: Callable  # (lengths, spans) -> chain
    lengths: np.ndarray
    spans: np.ndarray | None
    widths: tuple[int, ...]  # Of each variable of a position, in logits. A Boolean has 1.
    values: list[tuple[int, ...]]  # Those of one position.
    holds: Callable  # (example, a sequence of values) -> bool

    @property
    def chain(self):
        return self.make(self.lengths, self.spans)

    @property
    def length(self):
        return int(self.lengths.max())

    def logits(self, scale=2.0, seed=0):
        shape = (len(self.lengths), self.length, sum(self.widths))
        return np.float32(scale * np.random.default_rng(seed).normal(size=shape))

    @property
    def padding(self):
        return (np.arange(self.length) >= self.lengths[:, None])[..., None]

    def space(self, example):
        """`[assignments, length, variables]`, without padding, and which are models."""
        rows = list(itertools.product(self.values, repeat=self.lengths[example]))
        shape = (len(rows), self.lengths[example], len(self.widths))
        return np.array(rows, int).reshape(shape), np.array([self.holds(example, r) for r in rows])

    def flat(self, rows):
        """Padded assignments, one declaration after another."""
        pad = [(0, 0), (0, self.length - rows.shape[1]), (0, 0)]
        return np.pad(rows, pad, constant_values=sof.NO_VALUE).swapaxes(1, 2).reshape(len(rows), -1)

    def scores(self, rows, logits):
        """Each row's log-probability, and its one-hot form, laid out like the logits."""
        logits, total, hot = np.float64(logits[: rows.shape[1]]), np.zeros(len(rows)), []
        heads = np.split(logits, np.cumsum(self.widths)[:-1], -1)
        for index, head in enumerate(heads):
            values = rows[..., index] - min(each[index] for each in self.values)
            both = np.concatenate([np.zeros_like(head), head], -1) if head.shape[1] == 1 else head
            log_probs = both - np.logaddexp.reduce(both, -1, keepdims=True)
            total += log_probs[np.arange(len(head)), values].sum(-1)
            hot.append(np.eye(both.shape[1])[values][..., -head.shape[1] :])
        pad = [(0, 0), (0, self.length - rows.shape[1]), (0, 0)]
        return total, np.pad(np.concatenate(hot, -1), pad)


def table():
    allowed = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]])
    first, last = [1, 1, 0], [0, 0, 1]

    def holds(example, row):
        tags = [tag for (tag,) in row]
        moves = all(allowed[pair] for pair in itertools.pairwise(tags))
        return not tags or bool(first[tags[0]] and last[tags[-1]] and moves)

    def make(lengths, spans):
        return sof.transitions(allowed, 5, first=first, last=last, lengths=lengths)

    # No sequence of one tag is legal.
    return Case(make, np.array([5, 3, 1, 0]), None, (3,), [(0,), (1,), (2,)], holds)


def _with_spans(tags, scheme):
    spans = np.random.default_rng(1).random((4, 4, 4)) < 0.55

    def holds(example, row):
        found = labelled_spans([tags[tag] for (tag,) in row], tags)
        return found is not None and all(r == "V" or spans[example, i, j] for r, i, j in found)

    def make(lengths, spans):
        return sof.transitions(scheme(tags), 4, lengths=lengths, spans=spans, exempt=["V"])

    values = [(tag,) for tag in range(len(tags))]
    return Case(make, np.array([4, 4, 3, 1]), spans, (len(tags),), values, holds)


def within():
    spans = np.random.default_rng(2).random((4, 3, 3)) < 0.7

    def holds(example, row):
        found = labelled_spans([BIO[tag] for tag, _, _ in row], BIO)
        rules = (
            [True, capital and pos == 2, capital or pos == 1][tag] for tag, capital, pos in row
        )
        return found is not None and all(rules) and all(spans[example, i, j] for _, i, j in found)

    def make(lengths, spans):
        return sof.transitions(sof.bio(BIO[:3]), 3, lengths=lengths, spans=spans, rules=RULES)

    values = list(itertools.product(range(3), range(2), (1, 2)))
    return Case(make, np.array([3, 3, 2, 1]), spans, (3, 1, 2), values, holds)


CASES = {
    "table": table,
    "bio": functools.partial(_with_spans, BIO, sof.bio),
    "bioul": functools.partial(_with_spans, BIOUL, sof.bioul),
    "within": within,
}
