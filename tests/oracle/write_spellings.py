"""Checks `cases.SAME` with transformers: `python -m tests.oracle.write_spellings`."""

import tempfile
from pathlib import Path

import torch

from tests.oracle import cases
from tests.oracle.write_goldens import load


@torch.no_grad()
def main():
    for name, (case, changes) in cases.SAME.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(cases.write_tiny(Path(folder), case, cases.TINY[case] | changes))
            logits = model(torch.tensor([cases.TOKENS]), use_cache=False).logits[0, :, : cases.KEPT_LOGITS]
        torch.testing.assert_close(logits, torch.tensor(cases.golden(case)["logits"]), atol=3e-4, rtol=0, msg=name)


if __name__ == "__main__":
    main()
