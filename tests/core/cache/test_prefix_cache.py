"""Which requests may read which pages."""

import pytest

from jax_engine.core.cache import prefix_cache
from tests.core.fake import PAGE, Rig, numbers

PROMPT = numbers(0, 3 * PAGE + 1)


def test_a_tenant_hits_its_own_prefix_and_never_anothers(groups):
    rig = Rig(groups=groups)
    assert [rig.cached(PROMPT, tenant=tenant) for tenant in "abab"] == [0, 0, 3 * PAGE, 3 * PAGE]


@pytest.mark.parametrize(
    ("scope", "shares"),
    [("key", [0, 1, 0, 1, 0]), ("salt", [0, 0, 0, 1, 0]), ("off", [0, 0, 0, 0, 0])],
)
@pytest.mark.parametrize("n", [1, 2])
def test_the_scope_decides_which_salts_share(scope, shares, n, groups):
    rig = Rig(scope=scope, groups=groups)
    hits = [rig.cached(PROMPT, cache_salt=salt, n=n) for salt in (None, None, "x", "x", "y")]
    assert hits == [3 * PAGE * shared for shared in shares]


def test_a_tenant_and_a_salt_cannot_be_spelt_to_collide():
    owners = [("ab", None), ("a", "b"), ("", "ab"), ("a", "salt:0:"), ("asalt:", None), ("a", "salt:"), ("a", "\ud800")]
    rig = Rig(pages=64)
    assert [rig.cached(PROMPT, tenant=tenant, cache_salt=salt) for tenant, salt in owners] == [0] * len(owners)


def test_a_page_is_found_only_after_the_same_beginning():
    rig = Rig()
    first, second, third = (numbers(start, PAGE) for start in range(3))
    rig.cached([*first, *second, 0])
    rig.cached([*third, 0])
    assert rig.cached([*third, *second, 0]) == PAGE
    assert rig.cached([*second, 0]) == 0


def test_a_hash_collision_is_not_a_hit(monkeypatch, groups):
    monkeypatch.setattr(prefix_cache, "_digest", lambda **_: b"constant")
    rig = Rig(groups=groups)
    assert [rig.cached(numbers(start, 9)) for start in (0, 1, 0)] == [0, 0, PAGE]


def test_a_prompt_of_whole_pages_recomputes_its_end_and_keeps_the_chain(groups):
    rig = Rig(groups=groups)
    prompt = numbers(0, 3 * PAGE)
    assert [rig.cached(prompt), rig.cached(prompt), rig.cached([*prompt, 1])] == [0, 2 * PAGE, 3 * PAGE]


def test_the_next_turn_hits_each_choices_answer(groups):
    rig = Rig(groups=groups)
    id = rig.add(PROMPT, n=2, max_tokens=8)
    rig.finish()
    assert [rig.cached(PROMPT + answer.token_ids) for answer in rig.answers(id)] == [5 * PAGE] * 2


def test_prompt_logprobs_write_the_cache_but_do_not_read_it(groups):
    rig = Rig(groups=groups)
    assert [rig.cached(PROMPT, prompt_logprobs=count) for count in (1, 0, None)] == [0, 0, 3 * PAGE]


def test_a_flush_drops_only_its_tenants_pages_and_spares_a_running_request(groups):
    rig = Rig(groups=groups)
    rig.cached(PROMPT, tenant="b")
    rig.add(PROMPT, tenant="a")
    rig.step()
    rig.cache.flush("a")
    rig.add(numbers(1, 20), tenant="a")
    rig.finish()
    assert [rig.cached(PROMPT, tenant=tenant) for tenant in "ab"] == [0, 3 * PAGE]


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    rig = Rig(pages=8)
    old, new = numbers(0, 13), numbers(1, 13)
    for prompt in (old, new, numbers(2, 9)):
        rig.cached(prompt, max_tokens=1)
    assert rig.cached(old[:13], max_tokens=1) == 2 * PAGE


def test_pages_of_a_step_that_was_not_finite_are_never_reused(groups):
    rig = Rig(groups=groups)
    struck = rig.add(PROMPT)
    rig.add(numbers(1, 5))
    rig.runner.spoil = "finite", 1
    rig.finish(cut_short=[struck])
    assert rig.reasons(struck) == ["error"]
    assert rig.cached(PROMPT) == 0
