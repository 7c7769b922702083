"""The first host's runner sends each operation to the other hosts, which repeat it on their own."""

from collections import deque
from functools import partial
from typing import NoReturn

from jax_engine.core.plan import LogitRows, PlanEdits, StepPlan, StepResult
from jax_engine.runner.cluster.hosts import Hosts
from jax_engine.runner.programs import Programs
from jax_engine.runner.runner import Runner, Step
from jax_engine.runner.weights import WeightStore


class LeadingRunner(Runner):
    """Anything else that runs on the mesh would wait for the other hosts for ever: see `require_one_host`."""

    def __init__(self, hosts: Hosts, store: WeightStore, programs: Programs) -> None:
        super().__init__(store, programs)
        self.hosts = hosts

    def launch(self, plan: StepPlan, bucket: int | None = None) -> Step:
        message = ["launch", vars(plan) | {"rows": vars(plan.rows)}, bucket]
        return _LeadingStep(**vars(self.hosts.order(message, partial(super().launch, plan, bucket))))

    def compile(self, buckets: list[int]) -> None:
        self.hosts.order(["compile", buckets], partial(super().compile, buckets))

    def sleep(self, level: int) -> None:
        self.hosts.order(["sleep", level], partial(super().sleep, level))

    def wake_up(self) -> None:
        self.hosts.order(["wake_up"], super().wake_up)


class _LeadingStep(Step):
    runner: LeadingRunner

    def sample(self, edits: PlanEdits) -> None:
        message = ["sample", *(list(by_row.items()) for by_row in vars(edits).values())]
        self.runner.hosts.order(message, partial(super().sample, edits))

    def read(self) -> StepResult:
        return self.runner.hosts.order(["read"], super().read)


def follow(hosts: Hosts, runner: Runner) -> NoReturn:
    """It reads each step too, since only that shows an error on its devices."""
    unread: deque[Step] = deque()
    while True:
        match hosts.receive():
            case ["launch", plan, bucket]:
                unread.append(runner.launch(StepPlan(**plan | {"rows": LogitRows(**plan["rows"])}), bucket))
            case ["sample", *edits]:
                unread[-1].sample(PlanEdits(*map(dict, edits)))
            case ["read"]:
                unread.popleft().read()
            case ["compile", buckets]:
                runner.compile(buckets)
            case ["sleep", level]:
                runner.sleep(level)
            case ["wake_up"]:
                runner.wake_up()
            case message:
                raise ConnectionError(f"host 0 sent the unknown order {message[0]!r}")
