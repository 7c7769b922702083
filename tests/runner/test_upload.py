"""A step's upload on an accelerator, which holds only the live pages."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.core.limits import Limits
from jax_engine.core.plan import PLAIN_ROW, LogitRows, StepPlan
from jax_engine.runner.buckets import choose_buckets
from jax_engine.runner.inputs import padded_plan
from jax_engine.runner.upload import UploadLayout
from tests.answers import answer, complete

PAGE, POOL = 16, 9000


def decoding(tables):
    """A step in which each sequence writes the first slot of its last page."""
    counts = np.array([len(table) for table in tables])
    indices = np.arange(len(tables))
    rows = LogitRows(indices, PLAIN_ROW.repeat(len(tables)))
    starts = np.arange(len(tables) + 1)
    return StepPlan(indices, (counts - 1) * PAGE, starts, 0 * indices, np.concatenate(tables), counts, rows)


def uploaded(plan, max_model_len):
    limits = Limits(1000, None, max_model_len, 128, 4096, 0, PAGE, POOL)
    buckets = choose_buckets(limits, "gpu", padding_is_free=False)
    layout = UploadLayout.of(limits, buckets, buckets.holding(len(plan.tokens)))
    return padded_plan(plan, limits, layout), layout


@pytest.mark.parametrize(("requests", "pages", "kibibytes"), [(1, 64, 2), (32, 64, 16), (128, 64, 64), (1, 8192, 64)])
def test_the_bytes_of_a_decode_step_follow_the_live_pages_and_not_max_model_len(requests, pages, kibibytes):
    plan = decoding([np.arange(1, pages + 1)] * requests)
    for max_model_len in (pages * PAGE, 131072, 2**20):
        assert uploaded(plan, max_model_len)[0].nbytes == 1024 * kibibytes


@pytest.mark.parametrize("counts", [[1], [3, 1, 700], [1024] * 8, [1] * 7 + [1024], [1024, 1]])
def test_the_device_spreads_the_pages_into_the_table_at_every_length(counts):
    """Eight full rows name more pages than some pools have, as sequences with a shared prefix do."""
    random = np.random.default_rng(0)
    tables = [random.integers(1, POOL + 1, count) for count in counts]
    upload, layout = uploaded(decoding(tables), 1024 * PAGE)
    uploads = [upload if length == len(upload) else np.zeros(length, np.int32) for length in layout.lengths]
    table = jax.jit(lambda uploads: layout.page_table(layout.read(uploads)))(uploads)
    expected = np.zeros((8, 1024), np.int32)
    for row, pages in zip(expected, tables, strict=False):
        row[: len(pages)] = pages
    np.testing.assert_array_equal(table, expected)
    assert layout.split(upload).written_pages[: len(tables)].tolist() == [pages[-1] for pages in tables]


@pytest.mark.parametrize(
    ("field", "values"),
    [("pages", [1, 2, 0]), ("pages", [1, POOL + 1, 3]), ("positions", [PAGE, 0]), ("page_counts", [-1, 4])],
)
def test_a_page_out_of_range_or_in_a_neighbours_list_never_reaches_the_device(field, values):
    plan = decoding([[1], [2, 3]])
    with pytest.raises(IndexError):
        uploaded(StepPlan(**vars(plan) | {field: np.array(values)}), 2 * PAGE)


def test_more_pages_than_a_row_holds_never_reach_the_device():
    plan = decoding([[1, 2, 3]])
    with pytest.raises(IndexError, match="page counts"):
        uploaded(StepPlan(**vars(plan) | {"positions": np.array([0])}), 2 * PAGE)


@pytest.mark.usefixtures("quick_compilation")
def test_sequences_that_share_more_pages_than_the_pool_has_need_one_upload_a_step_and_no_other_program(tiny_folder):
    prompt = list(range(250)) * 2
    uploads = []
    params = SamplingParams(temperature=0, max_tokens=3, repetition_penalty=1.5, logprobs=0, ignore_eos=True)
    with LLM(tiny_folder, kernel_backend="xla", kv_cache_tokens=1024, max_num_batched_tokens=8, max_num_seqs=8) as llm:
        (alone,) = complete(llm, [prompt], params)
        executables = llm._instance.runner.programs.executables

        def watched(forward, *arguments):
            (upload,) = (leaf for leaf in jax.tree.leaves(arguments) if not isinstance(leaf, jax.Array))
            uploads.append(upload)
            return forward(*arguments)

        executables["forward", 8] = partial(watched, executables["forward", 8])
        together = complete(llm, [prompt] * 8, params)
        layout = llm._instance.runner.programs.layouts[8]
        assert len(executables) == 2
    assert max(layout.split(upload).page_starts[-1] for upload in uploads) > 1024 // PAGE
    assert len({len(upload) for upload in uploads}) > 1
    assert list(map(answer, together)) == [answer(alone)] * 8


def uploaded_with_groups(padding_is_free, **changes):
    limits = Limits(1000, None, 8 * PAGE, 128, 4096, 0, PAGE, POOL, window=20, window_pages=7, state_slots=5)
    groups = {"window_pages": [0, 7, 2, 4], "state_reads": [5, 0], "state_writes": [0, 3]} | changes
    plan = replace(decoding([[9, 8, 7], [6]]), **{name: np.array(values) for name, values in groups.items()})
    buckets = choose_buckets(limits, "cpu", padding_is_free)
    layout = UploadLayout.of(limits, buckets, buckets.sizes[0])
    return padded_plan(plan, limits, layout), layout


@pytest.mark.parametrize("padding_is_free", [False, True])
def test_the_device_reads_the_window_table_and_the_state_slots(padding_is_free):
    upload, layout = uploaded_with_groups(padding_is_free)
    inputs = layout.read([upload if length == len(upload) else np.zeros(length, np.int32) for length in layout.lengths])
    assert layout.page_table(inputs)[:3, :4].tolist() == [[9, 8, 7, 0], [6, 0, 0, 0], [0] * 4]
    assert layout.window_table(inputs)[:3, :4].tolist() == [[0, 7, 2, 0], [4, 0, 0, 0], [0] * 4]
    assert (inputs.state_reads[:3].tolist(), inputs.state_writes[:3].tolist()) == ([5, 0, 0], [0, 3, 0])


@pytest.mark.parametrize(
    "changes",
    [
        {"window_pages": [0, 8, 2, 4]},
        {"window_pages": [0, 7, 0, 4]},  # A token would be written to the null page.
        {"window_pages": [1]},
        {"state_reads": [6, 0]},
        {"state_writes": [0, -1]},
        {"state_writes": [1]},
    ],
)
def test_a_bad_window_page_or_state_slot_never_reaches_the_device(changes):
    with pytest.raises(IndexError):
        uploaded_with_groups(True, **changes)
