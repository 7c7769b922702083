import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jax_engine.cli.main import run
from jax_engine.core.engine import Engine
from jax_engine.core.loop import EngineLoop


class Batch:
    """The command in this process, on a runner that is already compiled."""

    def __init__(self, folder, model, loaded, capsys):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.model = model
        self.loop = None
        self.loads = 0
        self.after_step = lambda result: result
        self.loaded = loaded
        self._capsys = capsys

    def load(self, _):
        def launch(plan):
            step = instance.runner.launch(plan)
            return SimpleNamespace(sample=step.sample, read=lambda: self.after_step(step.read()))

        instance = copy.copy(self.loaded)
        instance.validator = replace(instance.validator, cache_scope="key")
        self.loop = EngineLoop(instance.limits, launch, True, None, encode=instance.runner.encode)
        instance.engine = Engine(self.loop)
        self.loads += 1
        return instance

    def write(self, lines):
        raws = (line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode() for line in lines)
        self.input.write_bytes(b"".join(raw + b"\n" for raw in raws))

    def run(self, *flags):
        """Returns the exit status and standard error."""
        status = run(list(map(str, ["batch", self.model, "-i", self.input, "-o", self.output, *flags])))
        return status, self._capsys.readouterr().err

    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def answer(self, lines, *flags):
        """The rows of a fresh job."""
        self.write(lines)
        self.output.unlink(missing_ok=True)
        status, said = self.run(*flags)
        assert status == 0, said
        return self.rows()


@pytest.fixture
def batch(tmp_path, tiny_folder, loaded, capsys, monkeypatch):
    batch = Batch(tmp_path, tiny_folder, loaded, capsys)
    monkeypatch.setattr("jax_engine.serve.batch.job.ModelInstance", batch.load)
    return batch
