"""Drafts what followed the last time that a sequence's latest tokens occurred in it."""

from array import array
from weakref import WeakKeyDictionary
from zlib import crc32

from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.drafter import DraftEstimate

# Long prompts are indexed over several steps, so that they stall nobody. All the sequences share these tokens, and each
# gets at least more than a step can add to it.
_INDEXED_A_STEP, _LEAST_INDEXED = 2048, 40
_MOST_ENTRIES = 2**18
_LONGEST_MATCH = 16


class _Index:
    """A hash table from each n-gram to where its latest occurrence ends. Collisions overwrite, and lookups verify."""

    def __init__(self, sequence: Sequence, sizes: range) -> None:
        entries = len(sizes) * min(sequence.last_position, sequence.prompt_length + 4096)
        self._ends = array("i", [0]) * min(1 << (4 * entries).bit_length(), _MOST_ENTRIES)
        self._sizes = sizes
        self._indexed = 0
        self.source = 0  # of the last match's continuation

    def match(self, tokens: "array[int]", more: int = _INDEXED_A_STEP) -> int:
        """Indexes up to so many more tokens. Returns the length of the best earlier match of the last ones, or 0."""
        ends, mask, length = self._ends, len(self._ends) - 1, len(tokens)
        for end in range(self._indexed + 1, min(length, self._indexed + 1 + more)):
            for size in self._sizes:
                ends[crc32(tokens[max(end - size, 0) : end]) & mask] = self._indexed = end
        for size in reversed(self._sizes):
            source = ends[crc32(tokens[-size:]) & mask]
            if source >= size and tokens[source - size : source] == tokens[-size:]:
                self.source, matched = source, size
                while matched < min(source, _LONGEST_MATCH) and tokens[source - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                return matched
        return 0


class NgramDrafter:
    def __init__(self, longest: int, sizes: range) -> None:
        self._longest, self._sizes = longest, sizes
        self._indices: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def offer(self, sequence: Sequence) -> DraftEstimate | None:
        index = self._indices.get(sequence) or self._indices.setdefault(sequence, _Index(sequence, self._sizes))
        matched = index.match(sequence.tokens, max(_INDEXED_A_STEP // len(self._indices), _LEAST_INDEXED))
        return (
            DraftEstimate(self._longest, chance=matched / (matched + 3), kind=matched.bit_length()) if matched else None
        )

    def draft(self, lengths: dict[Sequence, int]) -> None:
        for sequence, length in lengths.items():
            source = self._indices[sequence].source
            for position in range(source, source + length):  # A short cycle runs on into the drafts themselves.
                sequence.add_draft(sequence.tokens[position])
