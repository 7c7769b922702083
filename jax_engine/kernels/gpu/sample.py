"""The sampler, as a fixed chain of kernels. Each skips the rows that do not need it, so the host decides nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import launch, padded
from jax_engine.kernels.gpu.sampler import draw, edit, report
from jax_engine.kernels.gpu.sampler.rows import Logits, Splits, describe_rows
from jax_engine.kernels.gpu.sampler.verdict import Verdict, verdict_kernel
from jax_engine.kernels.interface import LogitEdits, Samples, SamplingOptions

_SMALLEST_SPLIT = 16 * edit.WORD  # The edit kernel multiplies matrices with a row for each word of the mask.


@dataclass(frozen=True)
class Tiles:
    """All are powers of two."""

    split: int = 2048  # tokens of a row that one block takes
    warps: int = 4
    # With `warps`, ptxas spills a few registers of these two kernels to fit another block.
    histogram_warps: int = 2
    edit_warps: int = 8
    rows: int = 32  # worked on at once, by the kernels that only some rows need
    edges: int = 32  # of the histogram
    band_step: int = 1024  # tokens of the band that its block reads at once
    candidates: int = 16  # floors tried in one pass over the band
    band_warps: int = 16


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def sample(
    logits: Float[Array, "rows vocabulary"],
    options: SamplingOptions,
    edits: LogitEdits,
    live: Int[Array, ""],
    top_count: int,
    processed_logprobs: bool,
    tiles: Tiles,
    interpret: bool,
) -> Samples:
    count, vocabulary = logits.shape
    splits = Splits(vocabulary, max(_SMALLEST_SPLIT, min(tiles.split, padded(vocabulary))))
    rows, each_split = describe_rows(options, live), (count, splits.count)

    def stage(name: str, kernel: Callable[..., None], *outputs: Any, **settings: Any) -> Callable[..., Any]:
        usual: dict[str, Any] = {"grid": (min(count, tiles.rows), splits.count), "warps": tiles.warps, "stages": 1}
        return launch(kernel, name=f"sample_{name}", out_shape=outputs, interpret=interpret, **usual | settings)

    touched = edit.touched_splits(splits, rows, options, edits)
    apply_edits = stage("edit", partial(edit.edit_kernel, splits), _floats(count, vocabulary), warps=tiles.edit_warps)
    (edited,) = apply_edits(options, edits, logits, touched)
    sources = Logits(logits, edited, touched)

    winners = draw.Winners(_floats(*each_split), _ints(*each_split))
    scan = stage("scan", partial(draw.scan_kernel, splits), _floats(*each_split), winners, grid=each_split)
    peaks, unfiltered = scan(rows, sources)

    scanned = rows, sources, peaks, draw.falling_edges(options, rows, tiles.edges)
    histogram = draw.Histogram(_ints(*each_split, tiles.edges), _floats(*each_split, tiles.edges))
    (histogram,) = stage("histogram", partial(draw.histogram_kernel, splits), histogram, warps=tiles.histogram_warps)(
        *scanned
    )

    band = draw.Band(_floats(count, vocabulary), _ints(count, vocabulary), _ints(count), *[_floats(count)] * 3)
    find_band = stage("band", partial(draw.band_kernel, splits), winners, band, aliases={0: 0, 1: 1})
    winners, band = find_band(unfiltered, *scanned, histogram)

    verdict = Verdict(_ints(count), jax.ShapeDtypeStruct((count,), bool), _floats(count), _floats(count))
    decide = partial(verdict_kernel, splits, min(tiles.band_step, padded(vocabulary)), tiles.candidates)
    (verdict,) = stage("verdict", decide, verdict, grid=(count,), warps=tiles.band_warps)(rows, peaks, winners, band)

    top = max(top_count, 1)  # A kernel cannot take an empty array.
    sums, lists = _floats(*each_split), (*each_split, min(top, splits.size))
    shares = report.Shares(sums, sums, sums, _ints(*each_split), _floats(*lists), _ints(*lists))
    (shares,) = stage("share", partial(report.share_kernel, splits, processed_logprobs), shares)(rows, sources, verdict)

    merged = report.Report(_floats(count), _ints(count), _ints(count, top), _floats(count, top))
    (merged,) = stage("merge", partial(report.merge_kernel, splits), merged, grid=(count,), warps=1)(rows, shares)
    top_ids, top_logprobs = merged.top_ids[:, :top_count], merged.top_logprobs[:, :top_count]
    return Samples(verdict.tokens, verdict.valid, merged.logprobs, merged.ranks, top_ids, top_logprobs)
