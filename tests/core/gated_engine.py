"""A real engine on the fake runner. Its steps wait until the test allows them, so nothing depends on timing."""

import threading
from queue import SimpleQueue

from jax_engine.core.engine import Engine
from jax_engine.core.loop import EngineLoop
from jax_engine.core.updates import ChoiceCollector
from tests.core.fake import Rig, solo

PATIENCE = 20  # seconds before a hang is reported as one


class GatedEngine:
    """A step sets `stepping`, waits for `allowed`, and then raises `error` if there is one."""

    def __init__(self):
        self.rig = Rig()
        self.stepping = threading.Event()
        self.allowed = threading.Event()
        self.error = None
        self.engine = Engine(EngineLoop(self.rig.limits, self._run))

    def _run(self, plan):
        self.stepping.set()
        assert self.allowed.wait(PATIENCE)
        if self.error:
            raise self.error
        return self.rig.runner(plan)

    def submit(self, prompt, **options):
        """Returns the id, and a function that waits for the request's answers."""
        (id,) = self.engine.new_ids(1)
        batches = SimpleQueue()
        request, params = self.rig.request(prompt, **options)
        self.engine.submit([id], [request], batches.put)

        def answers():
            updates = []
            while sum(update.finish_reason is not None for update in updates) < params.n:
                updates += batches.get(timeout=PATIENCE)
            for answer in ChoiceCollector.join(updates):
                tokens, _ = solo(prompt, params, answer.choice, self.rig.limits.max_model_len)
                assert answer.token_ids == (
                    tokens if answer.finish_reason == "length" else tokens[: len(answer.token_ids)]
                )
            return ChoiceCollector.join(updates)

        return id, answers
