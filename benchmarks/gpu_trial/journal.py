"""The record of a command: one JSON line as each case begins, and one as it ends. Every process appends to it."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Case = dict[str, Any]

# A case "failed" if it raised, "died" if its process ended in it, and "hung" if its job passed its own deadline. The
# other outcomes are "ok", "skipped", "unfinished" if the stage's time ran out, and "rejected" for tiles that failed.
FAULTS = ("failed", "died", "hung")


@dataclass(frozen=True)
class Journal:
    """The file journal.jsonl."""

    path: Path

    def write(self, case: Case) -> None:
        with self.path.open("ab", buffering=0) as file:  # One write, so that the processes' lines never mix.
            file.write(json.dumps(case | {"time": round(time.time(), 2)}).encode() + b"\n")

    def cases(self, stage: str | None = None, job: str | None = None) -> list[Case]:
        """Returns the latest record of each case, in the order in which the cases began."""
        text = self.path.read_text() if self.path.exists() else ""
        lines = text.split("\n")[:-1]  # Text after the last newline is still being written.
        latest = {(case["stage"], case["job"], case["case"]): case for case in map(json.loads, lines)}
        return [case for case in latest.values() if stage in (None, case["stage"]) and job in (None, case["job"])]

    def figures(self, job: str, name: str) -> Case:
        """Returns the figures of this case in any stage, or an empty dictionary if it has not passed."""
        passed = (case for case in self.cases(job=job) if case["case"] == name and case["outcome"] == "ok")
        return next(passed, {})
