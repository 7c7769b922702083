"""The real loop and scheduler under random arrivals, aborts, faults and pool pressure."""

from collections import Counter
from dataclasses import replace
from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.core.fake import EOS, IMAGE, IMAGES, Rig, Steps, digest, image, numbers

REACHED = Counter()
LARGEST_CROP = 6
STATES = ["preempted", "decoding", "prefilling", "waiting"]

OPTIONS = {
    "n": [2, 3],
    "priority": [-1, 1],
    "ignore_eos": [False],
    "min_tokens": [3],
    "stop_token_ids": [[7]],
    "allowed_token_ids": [[1, 2], [5, 7, 33, EOS]],
    "logit_bias": [{3: 1.5}, {4: -2, 35: 9}],
    "logprobs": [0, 2],
    "prompt_logprobs": [0, 2],
    "temperature": [0.5],
    "top_k": [5],
    "top_p": [0.9],
    "min_p": [0.1],
    "repetition_penalty": [1.25],
    "presence_penalty": [0.75],
    "frequency_penalty": [-0.25],
}
# Hypothesis favours small, alike values, which seldom fill the pool. So it draws a seed, and the seed draws the load.
SEEDS = st.integers(0, 2**32).map(Random)


def state(rig, sequence):
    if sequence in rig.scheduler.running:
        return "decoding" if sequence.generated else "prefilling"
    return "preempted" if sequence.generated else "waiting"


class Traffic(RuleBasedStateMachine):
    rig = None
    groups = None  # The test sets it.

    @initialize(random=SEEDS)
    def start(self, random):
        pages, seqs, budget = map(random.choice, ([7, 8, 12], [1, 3, 6, 6], [1, 3, 7, 32]))
        scope = random.choice(["key", "key", "salt", "off"])
        self.overlap = random.random() < 0.5
        sizes = {"spare": random.choice([0, 2, 9, None]), "window": random.choice([1, 4, 6, 9])}
        images = random.choice([None, None, IMAGES, replace(IMAGES, is_bidirectional=True)])
        if images and images.is_bidirectional:
            budget = max(budget, LARGEST_CROP + seqs)
        sizes["model"] = {"images": images}
        self.rig = Rig(pages, seqs, budget, length=28, scope=scope, overlap=self.overlap, groups=self.groups, **sizes)
        if random.random() < 0.3:  # A stream then leaves prompts their fewest tokens.
            self.rig.runner.seconds = lambda tokens: 0.1 + tokens
        self.drafter = random.choice([None, None, "ngram", "model"])
        max_drafts = random.choice([1, 3, 9])
        if self.drafter == "ngram":
            self.rig.ngrams(max_drafts)
        elif self.drafter == "model":
            length = random.choice([18, 28])
            self.rig.draft_model(max_drafts, length, is_wrong_after=lambda context: digest(context) % 4 == 0)
        self.owners = {}
        self.cut_short = set()
        for _ in range(3):
            self.arrive(random)

    @rule(random=SEEDS)
    def arrive(self, random):
        prompt = numbers(random.randrange(2), random.choice([1, 4, 8, 13, 17]))
        prompt += random.choices([0, 1], k=random.randrange(4))
        tenant, salt = random.choice([("a", None), ("b", None), ("a", "salt")])
        options = {name: random.choice(values) for name, values in OPTIONS.items() if random.random() < 0.25}
        options |= {"max_tokens": random.choice([3, 12, 20, None]), "seed": random.randrange(-(2**63), 2**63)}
        if random.random() < (0.2 if self.drafter else 0.5) and not options.keys() & {
            "allowed_token_ids",
            "min_tokens",
        }:
            options["constraint"] = Steps
        if self.rig.limits.images and random.random() < 0.7:
            crops = random.choice([[(1, 2)], [(2, 3)], [(1, 3), (2, 2)]])
            at = random.choice([0, 3, 6]) % len(prompt)
            prompt = [token % IMAGE for token in prompt]
            prompt[at:at] = [IMAGE] * sum(rows * columns for rows, columns in crops)
            options["images"] = [image(random.choice("ab"), *crops)]
            options.pop("prompt_logprobs", None)  # The oracle would ask for those of the features' numbers.
        options["is_streamed"] = random.random() < 0.5
        self.owners[self.rig.add(prompt, tenant=tenant, cache_salt=salt, **options)] = tenant, salt
        self.run(random.randrange(4))

    @rule(steps=st.integers(1, 12))
    def run(self, steps):
        for _ in range(steps):
            if self.rig.loop.has_work:
                self.rig.step()

    @rule(wanted=st.sampled_from(STATES))
    def abort(self, wanted):
        """Waits a few steps for a sequence to be in the wanted state."""
        for _ in range(30 if wanted == "preempted" else 3):
            for id, group in self.rig.loop.groups.items():
                if any(state(self.rig, sequence) == wanted for sequence in group.sequences.values()):
                    REACHED[wanted] += 1
                    self.cut_short.add(id)
                    self.rig.abort(id)
                    self.rig.abort(id)
                    return
            self.run(1)

    @rule(flag=st.sampled_from(["finite", "valid"]), which=st.integers(0, 31))
    def spoil_a_step(self, flag, which):
        rig = self.rig
        live = list(rig.loop.groups)
        if not live:
            return
        rig.runner.spoil = flag, which
        rig.step()
        spoiled = None if rig.runner.spoil else rig.runner.spoiled  # `spoil` is still set if no step was launched.
        rig.runner.spoil = None
        self.run(self.overlap)
        failed = [id for id in live if "error" in rig.reasons(id)]
        may_miss = self.overlap or self.drafter or any(rig.constraints.values())  # on a spare step or a draft
        assert len(failed) == (spoiled is not None) or (may_miss and not failed)
        for id in failed:
            prompt = rig.submitted[id][0]
            assert prompt[: len(spoiled)] == spoiled[: len(prompt)]
            REACHED[flag] += 1
        self.cut_short.update(failed)

    @rule(tenant=st.sampled_from("ab"))
    def flush(self, tenant):
        self.rig.cache.flush(tenant)

    @invariant()
    def each_page_is_available_or_held_by_one_owner(self):
        for group in self.rig.cache.groups:
            holders = {}
            for sequence in self.rig.scheduler.running:
                for page in group.held(sequence):
                    assert holders.setdefault(page, self.owners[sequence.group.id]) == self.owners[sequence.group.id]
            assert len(holders) + group.pool.available == group.pool.size

    def teardown(self):
        if self.rig:
            self.rig.finish(self.cut_short)
            REACHED["preemption"] += self.rig.scheduler.preemptions
            REACHED["image"] += len(self.rig.encoder.slices)
            REACHED["carry"] += sum(plan.carry_slots.any() for plan in self.rig.runner.plans)
            REACHED[self.drafter] += sum(answer.accepted for id in self.owners for answer in self.rig.answers(id))
            REACHED["cache hit"] += sum(self.rig.answers(id)[0].cached_tokens > 0 for id in self.owners)


def test_each_choice_ends_once_with_its_solo_answer_and_every_page_comes_back(groups, monkeypatch):
    REACHED.clear()
    monkeypatch.setattr(Traffic, "groups", groups)
    run_state_machine_as_test(Traffic, settings=settings(max_examples=100, stateful_step_count=20))
    events = [None, "ngram", "model", "preemption", "carry", "image", "cache hit", "finite", "valid", *STATES]
    assert not [event for event in events if not REACHED[event]]
