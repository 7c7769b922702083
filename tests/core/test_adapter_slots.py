"""Adapters take turns in the slots, and no sequence ever runs on a slot that holds anything but its own."""

import random
from dataclasses import replace
from typing import NamedTuple

import pytest

from tests.core.fake import POISON, Rig, numbers


class FakeAdapter(NamedTuple):
    """It adds its number to the seed of each row that runs on its slot."""

    number: int

    @property
    def digest(self):
        return str(self.number).encode()


class AdapterRig(Rig):
    def __init__(self, slots, modules=3, **options):
        self.contents = [0] + [POISON] * slots
        self.written = []
        self._modules = modules
        super().__init__(model={"adapter_slots": slots}, write_adapter=self._write, **options)
        self.runner.seconds = lambda tokens: 0.0  # So a step has time to copy just one module while others run.
        self.loop._launch = self._launch

    def _write(self, adapter, slot):
        self.written.append(adapter.number)
        for _ in range(self._modules):
            self.contents[slot] = POISON
            yield
        self.contents[slot] = adapter.number

    def _launch(self, plan):
        sequences = plan.starts.searchsorted(plan.rows.tokens, side="right") - 1
        assert POISON not in [self.contents[slot] for slot in plan.adapter_slots]
        for row, sequence in enumerate(sequences):
            plan.rows.options["seed_low"][row] += self.contents[plan.adapter_slots[sequence]]
        return self.runner(plan)

    def add(self, prompt, adapter=0, **options):
        id = super().add(prompt, adapter=FakeAdapter(adapter) if adapter else None, seed=100, **options)
        self.submitted[id] = prompt, replace(self.submitted[id][1], seed=100 + adapter)
        return id

    def steps_until_done(self, id, meanwhile=lambda: None):
        for steps in range(300):
            if (id, 0) in self.ended:
                return steps
            meanwhile()
            self.step()
        pytest.fail("the request starved")


def test_one_step_mixes_adapters_and_the_base_model():
    rig = AdapterRig(slots=3)
    for adapter in (1, 0, 2, 3):
        rig.add(numbers(adapter, 3), adapter, max_tokens=30)
    rig.finish()
    assert any(sorted(plan.adapter_slots) == [0, 1, 2, 3] for plan in rig.runner.plans)


def test_others_decode_while_an_adapter_is_copied():
    rig = AdapterRig(slots=1, modules=10)
    running = rig.add(numbers(0, 3), max_tokens=40)
    rig.step()
    rig.add(numbers(1, 3), 1)
    rig.step(8)
    assert len(rig.updates[running]) == 9 and rig.contents[1] == POISON
    rig.finish()


def test_requests_that_wait_for_a_slot_hold_up_no_others():
    rig = AdapterRig(slots=1)
    rig.add(numbers(0, 3), 1, max_tokens=60)
    rig.add(numbers(1, 3), 2)
    assert rig.steps_until_done(rig.add(numbers(2, 3))) < 10
    rig.finish()


def test_one_slot_serves_interleaved_adapters_in_batches():
    rig = AdapterRig(slots=1)
    for index in range(16):
        rig.add(numbers(index, 3), 1 + index % 2)
    rig.finish()
    assert rig.written == [1, 2]


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_stream_of_requests_for_one_adapter_does_not_starve_another(tenant):
    rig = AdapterRig(slots=1)
    rig.add(numbers(0, 3), 1)
    rig.step(3)
    waiting = rig.add(numbers(1, 3), 2, tenant=tenant)
    assert rig.steps_until_done(waiting, lambda: rig.add(numbers(2, 3), 1)) < 30
    rig.finish()


def test_a_tenant_that_changes_adapter_with_each_request_does_not_starve_another():
    rig = AdapterRig(slots=1)
    for adapter in range(1, 30):
        rig.add(numbers(adapter, 3), adapter, tenant="busy")
    rig.step(3)
    assert rig.steps_until_done(rig.add(numbers(0, 3), 99, tenant="other")) < 30
    rig.finish()


def test_a_tenant_that_holds_every_slot_gives_one_up():
    rig = AdapterRig(slots=2, pages=128)
    for adapter in (1, 2):
        rig.add(numbers(adapter, 3), adapter, tenant="busy", max_tokens=150)
    rig.step(12)
    assert rig.steps_until_done(rig.add(numbers(0, 3), 3, tenant="other")) < 20
    rig.finish()


def test_cached_pages_belong_to_one_adapter():
    rig = AdapterRig(slots=1)
    assert [rig.cached(numbers(0, 9), adapter=adapter) for adapter in (0, 1, 2, 1, 0)] == [0, 0, 0, 8, 8]


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_gets_its_own_adapters_and_ends(seed):
    draw = random.Random(seed)
    rig = AdapterRig(draw.randint(1, 3), pages=draw.choice([8, 32]), seqs=4, budget=8, overlap=seed % 2 == 0)
    aborted = set()
    for _ in range(40):
        options = {"tenant": draw.choice("abc"), "priority": draw.randrange(2), "n": draw.choice([1, 1, 2])}
        id = rig.add(numbers(draw.randrange(3), draw.randint(1, 14)), draw.randrange(6), **options)
        rig.step(draw.randrange(4))
        if draw.random() < 0.2:
            aborted.add(victim := draw.randint(0, id))
            rig.abort(victim)
    rig.finish(cut_short=aborted)
    assert not any(slot.users for slot in rig.scheduler.adapters.slots)
