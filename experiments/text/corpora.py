"""Readers for the corpora, in their publishers' formats."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Span = tuple[str, int, int]
"""A label, with its first and last token."""


class Sentence(NamedTuple):
    words: tuple[str, ...]
    pos: tuple[str, ...]
    tags: tuple[str, ...]  # BIO


class Proposition(NamedTuple):
    """A sentence with one of its predicates, whose role is V."""

    words: tuple[str, ...]
    pos: tuple[str, ...]
    constituents: list[Span]
    arguments: list[Span]


def read_gmb(path: Path) -> list[Sentence]:
    """The distinct sentences of the Groningen Meaning Bank's `ner_dataset.csv`, in order."""
    content = path.read_bytes()
    if not content.isascii() and content == content.decode(errors="ignore").encode():
        raise ValueError(f"{path} has been saved as UTF-8. Use the published, Windows-1252 file.")
    sentences: list[list[list[str]]] = []
    with path.open(encoding="cp1252", newline="") as file:
        rows = csv.reader(file)
        if next(rows, None) != ["Sentence #", "Word", "POS", "Tag"]:
            raise ValueError(f"{path} must start with the line 'Sentence #,Word,POS,Tag'.")
        for number, *token in filter(any, rows):
            if number:
                sentences.append([])
            if len(token) != 3 or not sentences:
                raise ValueError(f"{path}, line {rows.line_num}: expected a token of a sentence.")
            sentences[-1].append(token)
    distinct: dict[tuple[str, ...], Sentence] = {}
    for tokens in sentences:
        sentence = Sentence(*zip(*tokens, strict=True))
        distinct.setdefault(sentence.words, sentence)
    return list(distinct.values())


def read_propbank(propbank: Path, treebank: Path, split: str) -> list[Proposition]:
    """The propositions of the English Web Treebank's `"train"`, `"dev"` or `"test"` split.

    PropBank publishes spans and parses without words, so those come from UD English-EWT. The few
    documents and sentences that the two divide differently are left out.
    """
    sources = treebank / "not-to-release"
    propositions = []
    for name in (sources / "file-lists" / f"files.{split}").read_text(encoding="utf-8").split():
        genre, file_name = name.split("/")
        skeleton = (propbank / "data/google/ewt" / genre / "00" / file_name).with_suffix(
            ".gold_skel"
        )
        if not skeleton.exists():
            continue
        texts, tables = _read_tables(sources / "sources" / name, "\t"), _read_tables(skeleton, None)
        if len(texts) != len(tables):
            continue
        for text, table in zip(texts, tables, strict=True):
            words = tuple(row[1] for row in text if row[0].isdigit())
            if len(words) == len(table):
                _, _, _, _, pos, parse, _, _, *predicates = zip(*table, strict=True)
                constituents = list(_brackets(parse))
                propositions += [
                    Proposition(words, pos, constituents, list(_brackets(column)))
                    for column in predicates
                ]
    if not propositions:
        raise ValueError(f"{propbank} has no data/google/ewt/*/00/*.gold_skel file for {split}.")
    return propositions


def _read_tables(path: Path, separator: str | None) -> list[list[list[str]]]:
    """The blocks of a CoNLL file, without their comments."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    blocks = itertools.groupby(lines, lambda line: bool(line.strip()))
    return [
        [line.split(separator) for line in block if not line.startswith("#")]
        for filled, block in blocks
        if filled
    ]


def _brackets(column: Sequence[str]) -> Iterator[Span]:
    """The spans of a column such as `(S(NP*`, `*)`, `*)`."""
    opened = []
    for position, cell in enumerate(column):
        opened += [(label, position) for label in re.findall(r"\(([^(*]*)", cell)]
        for _ in range(cell.count(")")):
            yield (*opened.pop(), position)


def bioul_tags(spans: Iterable[Span], length: int) -> list[str]:
    tags = ["O"] * length
    for label, start, end in spans:
        prefixes = "U" if start == end else "B" + "I" * (end - start - 1) + "L"
        tags[start : end + 1] = [f"{prefix}-{label}" for prefix in prefixes]
    return tags
