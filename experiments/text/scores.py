"""Span F1, as the CoNLL shared tasks score it."""

from collections.abc import Collection, Iterable, Sequence

from experiments.text.corpora import Span


def spans_of(tags: Sequence[str]) -> set[Span]:
    """The spans of BIO or BIOUL tags. A tag that cannot go on with a span starts a new one."""
    spans: list[Span] = []
    open_label = None
    for position, tag in enumerate(tags):
        prefix, _, label = tag.partition("-")
        if label:
            start = spans.pop()[1] if prefix in "IL" and label == open_label else position
            spans.append((label, start, position))
        open_label = label if prefix in "BI" else None
    return set(spans)


def span_f1(
    gold: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]], ignored: Collection[str] = ()
) -> float:
    """The F1 of the spans with exactly the right ends and label, over all labels not `ignored`."""
    right = total = 0
    for pair in zip(gold, predicted, strict=True):
        wanted, found = ({s for s in spans_of(tags) if s[0] not in ignored} for tags in pair)
        right += len(wanted & found)
        total += len(wanted) + len(found)
    return 2 * right / max(total, 1)
