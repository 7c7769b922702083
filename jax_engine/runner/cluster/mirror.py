"""The first host's runner sends each operation to the other hosts, which repeat it on their own."""

from collections import deque
from functools import partial
from typing import NoReturn

from jax_engine.core.plan import LaunchedStep, LogitRows, PlanEdits, StepPlan, StepResult
from jax_engine.runner.cluster.hosts import Hosts
from jax_engine.runner.image_encoder import EncoderRunner
from jax_engine.runner.programs import Programs
from jax_engine.runner.runner import Runner, Step
from jax_engine.runner.weights import WeightStore


class LeadingRunner(Runner):
    """The first host's runner.

    Any operation on the mesh that it does not send to the other hosts would wait for them for ever. So features that
    need one call `EngineConfig.require_one_host`.
    """

    def __init__(
        self, hosts: Hosts, store: WeightStore, programs: Programs, image_encoder: EncoderRunner | None = None
    ) -> None:
        super().__init__(store, programs, image_encoder=image_encoder)  # The encoder runs on this host alone.
        self.hosts = hosts

    def launch(self, plan: StepPlan, bucket: int | None = None) -> Step:
        message = ["launch", vars(plan) | {"rows": vars(plan.rows)}, bucket]
        step = self.hosts.order(message, partial(super().launch, plan, bucket))
        return _LeadingStep(**vars(step))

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
    """Repeats the first host's operations. It reads each step too, since only that reveals an error on its devices."""
    in_flight: deque[LaunchedStep] = deque()
    while True:
        match hosts.receive():
            case ["launch", plan, bucket]:
                fields = plan | {"rows": LogitRows(**plan["rows"])}
                in_flight.append(runner.launch(StepPlan(**fields), bucket))
            case ["sample", *edits]:
                in_flight[-1].sample(PlanEdits(*map(dict, edits)))
            case ["read"]:
                in_flight.popleft().read()
            case ["compile", buckets]:
                runner.compile(buckets)
            case ["sleep", level]:
                runner.sleep(level)
            case ["wake_up"]:
                runner.wake_up()
            case message:
                raise ConnectionError(f"host 0 sent the unknown order {message[0]!r}")
