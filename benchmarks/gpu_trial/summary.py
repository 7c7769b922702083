"""Turns the journal into summary.txt, the tile table, and the few lines that the command prints."""

import json
from collections import Counter
from collections.abc import Iterator

from benchmarks.gpu_trial.journal import FAULTS, Case
from benchmarks.gpu_trial.sizes import EXPERTS_AT_32, LONG_DECODE
from benchmarks.gpu_trial.trial import Trial

_LLAMA = "Llama-3.1-8B"
_TARGET_MILLISECONDS = {f"{_LLAMA} bf16": 5.6, f"{_LLAMA} int4": 2.5}  # a token of one request
_TARGET_SHARES = {(f"{_LLAMA} bf16", "prefill of 8192"): 0.75}
_TARGET_SHARES |= {(workload.name, "kernel"): 0.85 for workload in (LONG_DECODE, *EXPERTS_AT_32)}
_TARGET_COST = 0.1  # of batch invariance
_INVARIANT = ", batch invariant"
_KERNELS_SHOWN = 15
_FAULTS_SHOWN = 15


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


class _Report:
    """Writes the journal's cases as lines of text, with each figure beside its ceiling and its target."""

    def __init__(self, trial: Trial) -> None:
        self.cases = trial.journal.cases()
        self._has_targets = not trial.is_rehearsal
        self._passed = {(case["stage"], case["job"], case["case"]): case for case in self.cases if _is_ok(case)}
        self.machine = self._passed.get(("machine", "machine", "versions"), {})
        self._ceilings = self._passed.get(("machine", "machine", "ceilings"), {})

    def heading(self) -> str:
        if not self.machine:
            return "The machine could not be used."
        machine = self.machine
        ceilings = self._ceilings
        words = f"{machine['device']} ({machine['generation']}), JAX {machine['jax']}, Python {machine['python']}"
        if not ceilings:
            return words
        copy, read = (ceilings[f"{kind}_bytes_per_second"] / 1e12 for kind in ("copy", "read"))
        flops = ceilings["flops_per_second"] / 1e12
        return f"{words}: copies {copy:.2f} TB/s, reads {read:.2f} TB/s, {flops:.0f} TFLOP/s in bf16"

    def line(self, case: Case) -> str:
        figures = self._figures(case) if _is_ok(case) else [case["outcome"].upper(), case.get("error", "")]
        words = ", ".join(filter(None, figures)).partition("\n")[0][:250]
        return f"{case['job']}: {case['case']}: {words or 'ok'}"

    def _verdict(self, target: str, is_met: bool) -> str:
        return f" (H100 target {target}: {'met' if is_met else 'MISSED'})" if self._has_targets else ""

    def _figures(self, case: Case) -> Iterator[str]:
        job = case["job"]
        name = case["case"]
        seconds = case.get("seconds", 0)
        if seconds:
            target = _TARGET_MILLISECONDS.get(job) if name.startswith("decode, 1 ") and "bytes" in case else None
            yield _time(seconds) + (self._verdict(f"{target} ms", seconds * 1e3 <= target) if target else "")
        if "bytes" in case and self._ceilings:
            rate = max(self._ceilings["copy_bytes_per_second"], self._ceilings["read_bytes_per_second"])
            share, ceiling = max(
                (case["bytes"] / rate / seconds, "memory"),
                (case["flops"] / self._ceilings["flops_per_second"] / seconds, "bf16"),
            )
            target = _TARGET_SHARES.get((job, name))
            verdict = self._verdict(f"{target:.0%}", share >= target) if target else ""
            yield f"{share:.0%} of the {ceiling} rate{verdict}"
        if job.endswith(_INVARIANT) and "bytes" in case:
            if default := self._passed.get((case["stage"], job.removesuffix(_INVARIANT), name)):
                cost = seconds / default["seconds"] - 1
                yield f"{cost:+.1%} on the default" + self._verdict(f"{_TARGET_COST:.0%}", cost < _TARGET_COST)
        elif name != "kernel" and (kernel := self._passed.get((case["stage"], job, "kernel"))):
            yield f"{seconds / kernel['seconds']:.2f} times the kernel's time"
        if "kernel_seconds" in case:
            yield f"{_time(case['kernel_seconds'])} in {case['launches']:.0f} launches"
        if "host_share" in case:
            yield f"the host is busy for {case['host_share']:.0%} of it"
        if "seconds_to_load" in case:
            yield f"{_time(case['seconds_to_load'])} of it before the first request"
        for key in ("relative_error", "distance"):
            yield f"{key.replace('_', ' ')} {case[key]:.2g}" if key in case else ""
        for key in ("programs", "backend", "chosen"):
            yield f"{key} {case[key]}" if key in case else ""


def _is_ok(case: Case) -> bool:
    return case["outcome"] == "ok"


def _tile_table(report: _Report) -> str:
    """The whole table, with the best tiles so far for this card. A generation takes one line, as in the source."""
    table = report.machine["tiles"]
    for case in report.cases:
        if "chosen" in case:
            table[case["job"]][report.machine["generation"]] = case["chosen"]
    entries = []
    for use, generations in table.items():
        rows = ",\n".join(f'    "{generation}": {json.dumps(tiles)}' for generation, tiles in generations.items())
        entries.append(f'  "{use}": {{\n{rows}\n  }}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


def brief(trial: Trial) -> str:
    report = _Report(trial)
    lines = ["A rehearsal: the times mean nothing."] * trial.is_rehearsal + [report.heading()]
    for stage in dict.fromkeys(case["stage"] for case in report.cases):
        counts = Counter(case["outcome"] for case in report.cases if case["stage"] == stage)
        lines.append(f"{stage}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}")
    for case in report.cases:
        is_of_model = any(case["job"].startswith(model.name) for model in trial.sizes.models)
        is_headline = (case["stage"] == "timings" and is_of_model) or (case["job"], case["case"]) in _TARGET_SHARES
        if _is_ok(case) and (is_headline or "chosen" in case):
            lines.append(report.line(case))
    lines += [report.line(case) for case in report.cases if case["outcome"] in FAULTS][:_FAULTS_SHOWN]
    if failed := trial.failed_operations():
        lines.append(f"XLA stands in for kernels that fail. Give the next command: --without {' '.join(failed)}")
    return "\n".join(lines)


def write(trial: Trial) -> None:
    report = _Report(trial)
    lines = [brief(trial)]
    stages = list(dict.fromkeys(case["stage"] for case in report.cases))
    for stage in stages:
        lines.append(f"\n== {stage} ==")
        of_stage = [case for case in report.cases if case["stage"] == stage]
        jobs = [case["job"] for case in of_stage]
        for case in sorted(of_stage, key=lambda case: jobs.index(case["job"])):
            lines.append(report.line(case))
            for kernel in case.get("kernels", ())[:_KERNELS_SHOWN]:
                time = _time(kernel["seconds"])
                share = kernel["seconds"] / case["kernel_seconds"]
                lines.append(f"  {time:>10} {share:4.0%} {kernel['launches']:5.0f} x {kernel['name']}")
    (trial.out / "summary.txt").write_text("\n".join(lines) + "\n")
    if "sweep" in stages:
        (trial.out / "tiles.json").write_text(_tile_table(report))
