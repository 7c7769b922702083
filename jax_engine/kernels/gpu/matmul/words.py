"""Where the bits of a segment's codes lie in its 16-bit words.

A segment is 128 columns, cut into runs. A tile of words is as wide as a run, and its word j holds bits of column j of
several runs. So the same shift and mask take a code out of each word in a register, and the codes are then already
where the tensor cores need them.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import UInt8, UInt16

from jax_engine.kernels.quantized import Encoding

SEGMENT = 128  # columns whose codes share words, and whose scales are stored and loaded together


class Piece(NamedTuple):
    """`width` bits of a code, from its bit `lowest` on, which lie in a word of `tile` from bit `start` on."""

    tile: int
    start: int
    width: int
    lowest: int = 0


Run = tuple[Piece, ...]

# Where each of a word's floats has its magnitude and its sign. The first is where a bfloat16 has them, and the others
# are the fewest shifts away. The magnitude of a word's second FP8 code is in two pieces.
_FP4 = [(Piece(0, magnitude, 3), Piece(0, sign, 1, 3)) for magnitude, sign in [(6, 15), (3, 12), (9, 14), (0, 13)]]
_FP8 = [
    run
    for tile in range(2)
    for run in [
        (Piece(tile, 4, 7), Piece(tile, 15, 1, 7)),
        (Piece(tile, 0, 4), Piece(tile, 11, 1, 7), Piece(tile, 12, 3, 4)),
    ]
]


def runs_of(encoding: Encoding, bits: int) -> list[Run]:
    """The pieces of each run of a segment. Codes of an odd width need 16 runs to fill whole words."""
    if encoding in ("fp4", "fp8"):
        return [*(_FP4 if encoding == "fp4" else _FP8)]
    if encoding == "integer" and bits == 4:
        return [(Piece(0, start, 4),) for start in (0, 8, 4, 12)]
    runs: list[Run] = []
    for run in range(max(4, 16 // math.gcd(bits, 16))):
        tile, start = divmod(run * bits, 16)
        room = 16 - start
        straddling = Piece(tile, start, room), Piece(tile + 1, 0, bits - room, room)
        runs.append((Piece(tile, start, bits),) if bits <= room else straddling)
    return runs


def to_words(codes: UInt8[Array, "outputs columns"], encoding: Encoding, bits: int) -> UInt16[Array, "outputs words"]:
    """The columns must be whole segments."""
    runs = runs_of(encoding, bits)
    by_run = codes.astype(jnp.uint16).reshape(len(codes), -1, len(runs), SEGMENT // len(runs))
    tiles = [jnp.zeros_like(by_run[:, :, 0])] * (len(runs) * bits // 16)
    for run, pieces in enumerate(runs):
        for piece in pieces:
            tiles[piece.tile] |= (by_run[:, :, run] >> piece.lowest & 2**piece.width - 1) << piece.start
    return jnp.stack(tiles, axis=2).reshape(len(codes), -1)


def from_words(words: UInt16[Array, "outputs words"], encoding: Encoding, bits: int) -> UInt8[Array, "outputs columns"]:
    """The inverse of `to_words`."""
    runs = runs_of(encoding, bits)
    tiles = words.reshape(len(words), -1, len(runs) * bits // 16, SEGMENT // len(runs))

    def bits_of(piece: Piece) -> Array:
        return (tiles[:, :, piece.tile] >> piece.start & 2**piece.width - 1) << piece.lowest

    by_run = [jnp.asarray(sum(map(bits_of, pieces))) for pieces in runs]
    return jnp.stack(by_run, axis=2).reshape(len(words), -1).astype(jnp.uint8)
