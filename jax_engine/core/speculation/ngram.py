"""Prompt lookup: finds where a sequence's last tokens occurred in it before, and drafts the tokens that followed."""

from array import array
from weakref import WeakKeyDictionary
from zlib import crc32

from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.drafter import DraftEstimate

# A long prompt is indexed over several steps, so that it does not stall the others.
_INDEXED_PER_STEP = 2048  # tokens, divided among the sequences
_MIN_INDEXED = 40  # for each sequence. A step adds fewer tokens than this, so the index always catches up.
_MAX_ENTRIES = 2**18
_LONGEST_MATCH = 16


class _Index:
    """A hash table from each n-gram to where its latest occurrence ends. Collisions overwrite, and lookups verify."""

    def __init__(self, sequence: Sequence, sizes: range) -> None:
        entries = len(sizes) * min(sequence.last_position, sequence.prompt_length + 4096)
        self._ends = array("i", [0]) * min(1 << (4 * entries).bit_length(), _MAX_ENTRIES)
        self._sizes = sizes
        self._indexed = 0
        self.source = 0  # the position of the token that followed the latest match

    def match(self, tokens: "array[int]", limit: int = _INDEXED_PER_STEP) -> int:
        """Indexes up to `limit` more tokens. Returns the length of the best earlier match of the last tokens, or 0."""
        ends = self._ends
        mask = len(ends) - 1
        length = len(tokens)
        for end in range(self._indexed + 1, min(length, self._indexed + 1 + limit)):
            for size in self._sizes:
                ends[crc32(tokens[max(end - size, 0) : end]) & mask] = end
            self._indexed = end
        for size in reversed(self._sizes):
            source = ends[crc32(tokens[-size:]) & mask]
            if source >= size and tokens[source - size : source] == tokens[-size:]:
                self.source = source
                matched = size
                while matched < min(source, _LONGEST_MATCH) and tokens[source - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                return matched
        return 0


class NgramDrafter:
    """A `Drafter` that matches n-grams of these sizes. It trusts a longer match more."""

    def __init__(self, max_drafts: int, sizes: range) -> None:
        self._max_drafts = max_drafts
        self._sizes = sizes
        self._indices: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        index = self._indices.get(sequence) or self._indices.setdefault(sequence, _Index(sequence, self._sizes))
        matched = index.match(sequence.tokens, max(_INDEXED_PER_STEP // len(self._indices), _MIN_INDEXED))
        if not matched:
            return None
        return DraftEstimate(self._max_drafts, chance=matched / (matched + 3), kind=matched.bit_length())

    def draft(self, lengths: dict[Sequence, int]) -> None:
        for sequence, length in lengths.items():
            source = self._indices[sequence].source
            for position in range(source, source + length):  # A short cycle runs on into the drafts themselves.
                sequence.add_draft(sequence.tokens[position])
