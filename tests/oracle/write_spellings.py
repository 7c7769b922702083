"""Checks `cases.SAME` with transformers, and records its defaults: `python -m tests.oracle.write_spellings`."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from tests.oracle import cases
from tests.oracle.write_goldens import load


@torch.no_grad()
def main():
    for name, (case, changes) in cases.SAME.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(cases.write_tiny(Path(folder), case, cases.TINY[case] | changes))
            logits = model(torch.tensor([cases.TOKENS]), use_cache=False).logits[0, :, : cases.KEPT_LOGITS]
        torch.testing.assert_close(logits, torch.tensor(cases.golden(case)["logits"]), atol=3e-4, rtol=0, msg=name)
    families = sorted({config["model_type"] for config in cases.TINY.values()})
    defaults = {family: AutoConfig.for_model(family).to_diff_dict() for family in families}
    cases.golden_file("defaults").write_text(json.dumps(defaults, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
