"""BM25 as WebShop's Lucene index computes it.

`bm25s` scores the queries. Its own indexer holds the corpus and several copies of every posting in memory, so the
same three arrays are written here, a batch of products at a time.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN
from numpy.typing import NDArray
from Stemmer import Stemmer

from unstuck.envs.webshop.files import Product
from unstuck.seeds import derive_seed

HITS = 50
MAX_TERMS = 64
"""Distinct words of a query. Beyond that the commonest are left out: they cost the most and say the least."""
K1, B = 0.9, 0.4
BATCH = 20_000
STOP_WORDS = frozenset(STOPWORDS_EN)  # the same 33 as Lucene's

# Unicode's word boundaries, for English: "men's", "u.s.a" and "1,000.5" are single words.
_WORD = re.compile(r"\w+(?:[.:,;'’](?:(?<=[^\W\d][.:'’])(?=[^\W\d])|(?<=\d[.,;'’])(?=\d))\w+)*")


def indexed_text(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def term(word: str, stemmer: Stemmer) -> str:
    """What is indexed for a word; empty for a stop word."""
    word = word[:-2] if word.endswith(("'s", "’s")) else word
    return "" if word in STOP_WORDS else stemmer.stemWord(word) if len(word) > 2 else word


class _Vocabulary(dict[str, int]):
    """Words to the numbers of their terms. Stop words have 0."""

    def __init__(self) -> None:
        self.terms, self._stemmer = {"": 0}, Stemmer("porter", 0)

    def __missing__(self, word: str) -> int:
        self[word] = number = self.terms.setdefault(term(word, self._stemmer), len(self.terms))
        return number


def write_index(texts: Iterable[str], folder: Path) -> None:
    vocabulary, holders = _Vocabulary(), np.zeros(0, np.int64)  # for each term, the texts that hold it
    batch_lengths = []
    with TemporaryFile(dir=folder) as spool:
        for postings, own_lengths in _batches(iter(texts), vocabulary):
            np.save(spool, postings)
            batch_lengths.append(own_lengths)
            before, holders = holders, np.bincount(postings[0], minlength=len(vocabulary.terms))
            holders[: len(before)] += before
        # A term is looked up by its hash, so that the vocabulary is mapped and not parsed.
        hashes = np.fromiter(map(derive_seed, vocabulary.terms), np.int64)
        order = hashes.argsort()
        np.save(folder / "terms.npy", np.stack([hashes[order], order]))
        del vocabulary

        lengths = np.concatenate(batch_lengths)
        idf = np.log1p((len(lengths) - holders + 0.5) / (holders + 0.5))
        damping = K1 * (1 - B + B * _as_stored(lengths) / (lengths.mean() or 1))
        starts = np.concatenate([[0], holders.cumsum()])
        scores, numbers, free = np.empty(starts[-1], np.float32), np.empty(starts[-1], np.intp), starts[:-1].copy()
        spool.seek(0)
        for _ in batch_lengths:
            terms, own, counts = np.load(spool)
            present, first, sizes = np.unique(terms, return_index=True, return_counts=True)
            places = np.arange(len(terms)) + np.repeat(free[present] - first, sizes)
            scores[places], numbers[places] = idf[terms] * counts / (counts + damping[own]), own
            free[present] += sizes
    for name, values in ("data", scores), ("indices", numbers), ("indptr", starts):
        np.save(folder / f"{name}.csc.index.npy", values)


def _batches(texts: Iterator[str], vocabulary: _Vocabulary) -> Iterator[tuple[NDArray[np.int32], NDArray[np.intp]]]:
    """Postings [(term, text, count), n] in the order of terms, and the length of each text."""
    done = 0
    while batch := list(islice(texts, BATCH)):
        found, sizes = array("q"), []
        for own in map(words, batch):
            found.extend(map(vocabulary.__getitem__, own))
            sizes.append(len(own))
        terms, owners = np.asarray(found), np.repeat(np.arange(len(batch)), sizes)
        terms, owners = terms[terms > 0], owners[terms > 0]
        pairs, counts = np.unique(terms * BATCH + owners, return_counts=True)
        postings = np.stack([pairs // BATCH, pairs % BATCH + done, counts], dtype=np.int32)
        yield postings, np.bincount(owners, minlength=len(batch))
        done += len(batch)


def _as_stored(lengths: NDArray[np.intp]) -> NDArray[np.intp]:
    """Lucene keeps a length in one byte: of what exceeds 24, only the four leading bits."""
    excess = np.maximum(lengths - 24, 0)
    lost: NDArray[np.intp] = excess % 2 ** np.maximum(np.frexp(excess)[1] - 4, 0)
    return lengths - lost


class Index:
    def __init__(self, folder: Path, size: int) -> None:
        self._hashes, self._terms = np.load(folder / "terms.npy", mmap_mode="r")
        self._bm25 = bm25s.BM25(k1=K1, b=B)
        self._bm25.load_scores(folder, num_docs=size, mmap=True)
        self._bm25.nonoccurrence_array = None  # which only its own indexer and loader set

    def search(self, query: str) -> tuple[int, ...]:
        """The numbers of the best texts that hold any of the words. The earlier text wins a tie."""
        scores = self.scores(query)
        # The last hit among a sample is no better than the last hit of all, so only what reaches it needs sorting.
        sample = np.sort(scores[::64])
        floor = sample[-HITS] if len(sample) >= HITS else 0
        near = np.flatnonzero(scores >= floor if floor else scores > 0)
        return tuple(near[np.argsort(-scores[near], kind="stable")[:HITS]].tolist())

    def scores(self, query: str) -> NDArray[np.float32]:
        stemmer = Stemmer("porter", 0)  # one cannot be shared between threads
        hashes = np.array([derive_seed(term(word, stemmer)) for word in words(query)], np.int64)
        places = self._hashes.searchsorted(hashes) % len(self._hashes)
        counts = Counter(number for number in self._terms[places[self._hashes[places] == hashes]].tolist() if number)
        starts, holders, weights = (self._bm25.scores[name] for name in ("indptr", "indices", "data"))
        kept = sorted(counts, key=lambda number: (starts[number + 1] - starts[number], number))[:MAX_TERMS]
        scores: NDArray[np.float32] = self._bm25.get_scores_from_ids([one for one in kept if counts[one] == 1])
        # A repeated word counts each time. bm25s would also read it each time.
        for number in (one for one in kept if counts[one] > 1):
            own = slice(starts[number], starts[number + 1])
            np.add.at(scores, holders[own], counts[number] * weights[own])
        return scores
