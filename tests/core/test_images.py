"""The real loop and scheduler on prompts with images. The runner and the encoder are fakes."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from jax_engine.core.cache import features as feature_cache
from jax_engine.core.cache.prompt_pages import PromptPages
from jax_engine.core.checks import InvalidRequestError
from tests.core.fake import IMAGE, IMAGES, Rig, features_of, image

TWO_WAY = replace(IMAGES, is_bidirectional=True)
CAT, DOG = image("cat", (2, 5)), image("dog", (2, 5))
QUESTION = [1, 2, 3, *[IMAGE] * 10, 4, 5, 6, 7, 8]


def rig_for(images=IMAGES, **options):
    return Rig(model={"images": images}, **options)


def encoded(rig, prompt=QUESTION, images=(CAT,), **options):
    """Serves a request, and returns how many of its image tokens were encoded."""
    before = len(rig.encoder.slices)
    id = rig.add(prompt, images=images, **options)
    rig.finish()
    assert rig.answers(id)[0].encoded_tokens == len(rig.encoder.slices) - before
    return len(rig.encoder.slices) - before


@pytest.mark.parametrize("images", [IMAGES, TWO_WAY])
def test_pages_are_shared_only_up_to_the_first_image_that_differs(images, groups):
    rig = rig_for(images, groups=groups)
    prompt = [9] * 4 + QUESTION
    assert [rig.cached(prompt, images=[each]) for each in (CAT, CAT)] == [0, 20]
    assert rig.cached(prompt, images=[DOG]) <= 4
    assert rig.cached(prompt) <= 4  # Image tokens with no image are plain tokens.


def test_no_cache_hit_ends_among_tokens_that_see_each_other():
    hits = []
    for images in (IMAGES, TWO_WAY):
        rig = rig_for(images)
        rig.cached([9] * 4 + QUESTION, images=[CAT])
        hits.append(rig.cached([9] * 4 + QUESTION[:13] + [0, 0], images=[CAT]))
    assert hits == [16, 4]


def test_a_second_question_about_an_image_encodes_nothing():
    rig = rig_for()
    assert encoded(rig) == 10
    assert encoded(rig, [0, *QUESTION]) == 0  # It shares no page.
    assert encoded(rig, images=[DOG]) == 10


def test_features_are_shared_and_flushed_as_pages_are():
    rig = rig_for()
    callers = [{"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "salt"}]
    assert [encoded(rig, **caller) for caller in callers] == [10, 10, 10]
    rig.cache.flush("a")
    assert [encoded(rig, [0, *QUESTION], **caller) for caller in callers] == [10, 0, 10]
    rig.cache.clear()
    assert encoded(rig, tenant="b") == 10


@pytest.mark.parametrize("scope", ["salt", "off"])
def test_a_request_that_shares_no_page_shares_features_only_among_its_choices(scope):
    rig = rig_for(scope=scope)
    assert [encoded(rig, QUESTION[:14], n=n) for n in (1, 1, 3, 3)] == [10] * 4


def test_the_least_recently_used_features_make_room(monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 2 * features_of(CAT.crops[0]).nbytes)
    rig = rig_for()
    images = [CAT, DOG, CAT, image("cow", (2, 5)), CAT, DOG]
    assert [encoded(rig, [start, *QUESTION], [each]) for start, each in enumerate(images)] == [10, 10, 0, 10, 0, 10]


def test_features_from_another_worker_are_used_as_they_are():
    crops = tuple(replace(crop, pixels=None, features=features_of(crop)) for crop in CAT.crops)
    assert encoded(rig_for(), images=[CAT._replace(crops=crops)]) == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_the_encoder_spends_its_tenants_share_of_each_step(overlap):
    rig = rig_for(pages=128, budget=21, overlap=overlap)
    rig.add([1], max_tokens=40, tenant="decoding")
    rig.step()
    rig.add([IMAGE] * 60 + [1], images=[image("large", (6, 10))], tenant="image")
    rig.add([2] * 200, tenant="text")
    for step in range(1, 11):
        rig.step()
        assert len(rig.encoder.slices) == 5 * step  # Each costs 2 tokens.
        assert np.diff(rig.runner.plans[-1].starts).tolist() == [1, 10]
    rig.finish()


def test_two_crops_of_a_size_are_encoded_at_once_in_turn_and_a_smaller_one_passes_them():
    rig = rig_for(pages=256, budget=16)
    for tenant in "abc":
        rig.add([IMAGE] * 120 + [1], images=[image(tenant, (5, 8), (5, 8), (5, 8))], tenant=tenant)
    rig.step(2)
    small = rig.add([IMAGE] * 4 + [1], images=[image("small", (2, 2))], tenant="d", max_tokens=1)
    while rig.loop.has_work:
        rig.step()
        assert Counter(crop.tokens for crop in rig.encoder.in_progress)[40] <= 2
        assert rig.reasons(small) == ["length"] or len(rig.encoder.slices) < 60
    started = [crop.digest[:1] for crop in dict.fromkeys(rig.encoder.slices) if crop.tokens == 40]
    assert sorted(started[:3]) == [b"a", b"b", b"c"]
    rig.finish()


def test_a_crop_that_must_be_whole_gets_its_step_beside_tenants_who_leave_it_too_small_a_share():
    rig = rig_for(TWO_WAY, pages=512, budget=18)
    for tenant in "abc":
        rig.add([2] * 400, tenant=tenant)
    id = rig.add(QUESTION, images=[CAT], tenant="d", max_tokens=1)
    rig.step(12)
    assert rig.reasons(id) == ["length"]
    rig.finish()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_crop_that_the_encoder_fails_on_fails_only_its_request(overlap):
    rig = rig_for(overlap=overlap)
    ids = [rig.add(QUESTION, images=[each], n=2) for each in (CAT, image("broken", (2, 5)), DOG)]
    rig.finish(cut_short=[ids[1]])
    assert [rig.reasons(id) for id in ids] == [["length"] * 2, ["error"] * 2, ["length"] * 2]
    assert rig.answers(ids[1])[0].stop_reason == "no room for the crop"


def test_an_abort_stops_the_encoder_and_frees_its_place():
    rig = rig_for(budget=4)
    id = rig.add(QUESTION, images=[CAT])
    rig.step(2)
    assert rig.encoder.in_progress
    rig.abort(id)
    assert not rig.encoder.in_progress
    rig.add(QUESTION, images=[DOG])
    rig.finish(cut_short=[id])


def test_a_request_that_only_encodes_ends_with_its_features_and_runs_no_step():
    rig = rig_for(budget=4)
    images = [image("tiled", (1, 3), (2, 2)), CAT]
    for id in range(2):
        rig.loop.add(id, rig.validator.encoding_request(images))
        rig.step(12)
        (answer,) = rig.answers(id)
        assert (answer.finish_reason, answer.encoded_tokens) == ("stop", 0 if id else 17)
        assert np.array_equal(answer.pooled, np.concatenate([features_of(c) for each in images for c in each.crops]))
    assert not rig.runner.plans and not rig.loop.has_work and rig.cache.usage == 0


@pytest.mark.parametrize("budget", [1, 3, 7, 64])
def test_rope_positions_follow_each_crops_grid_however_the_prompt_is_cut(budget):
    rig = rig_for(replace(IMAGES, has_grid_positions=True), budget=budget)
    prompt, expected = [], []
    for part in (2, (2, 5), 1, (3, 2), (1, 1), 2):
        corner = max(map(max, expected), default=-1) + 1
        if isinstance(part, int):
            prompt += [1] * part
            expected += [[corner + index] * 3 for index in range(part)]
        else:
            prompt += [IMAGE] * (part[0] * part[1])
            expected += [[corner, corner + row, corner + column] for row, column in product(*map(range, part))]
    expected += [[expected[-1][0] + index] * 3 for index in (1, 2)]
    rig.add(prompt, images=[CAT, image("two", (3, 2), (1, 1))], max_tokens=3)
    rig.finish()
    assert np.concatenate([plan.grid_positions for plan in rig.runner.plans]).tolist() == expected


@pytest.mark.parametrize("images", [IMAGES, TWO_WAY])
def test_the_pages_that_are_handed_over_are_those_that_the_request_resumes_from(images):
    rig = rig_for(images)
    prompt = [9] * 4 + QUESTION[:14]
    rig.cached(prompt, images=[CAT])
    cat, dog = (PromptPages(rig.request(prompt, images=[each])[0], rig.cache) for each in (CAT, DOG))
    assert len(cat.find("full", range(cat.count))) * 4 == cat.count * 4 == rig.cached(prompt, images=[CAT])
    assert len(dog.find("full", range(dog.count))) == 1
    assert cat.hash != dog.hash


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        (QUESTION[4:], [CAT], "has 9 image tokens, and its images need 10"),
        (QUESTION, [CAT, DOG], "has 10 image tokens, and its images need 20"),
        ([IMAGE, 1, *QUESTION[4:]], [CAT], "other tokens among the image tokens from index 0"),
        (QUESTION[:13], [CAT], "ends with an image token"),
        ([IMAGE] * 65 + [1], [image("huge", (5, 13))], "an image of 65 tokens"),
        (QUESTION, [CAT._replace(crops=(replace(CAT.crops[0], pixels=None),))], "no pixels"),
        (QUESTION, [CAT._replace(crops=(replace(CAT.crops[0], features=np.zeros((10, 4))),))], "another model"),
    ],
)
def test_a_prompt_that_does_not_match_its_images_is_refused(prompt, images, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        rig_for().request(prompt, images=images)
    assert refusal.value.field == "prompt_token_ids"


def test_a_model_with_no_encoder_refuses_images():
    with pytest.raises(InvalidRequestError, match="takes only text"):
        Rig().request(QUESTION, images=[CAT])
