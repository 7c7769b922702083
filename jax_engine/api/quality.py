"""How well a model predicts a text, and how far its predictions are from another model's."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

Logits = Float[np.ndarray, "positions vocabulary"]


def _logprobs(logits: Logits) -> Logits:
    if not np.isfinite(logits).all():
        raise ValueError("the model computed a value that is not finite")
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass
class Quality:
    """Running sums of a model's loss, and of how it differs from an original model, over the positions so far."""

    tokens: int = 0
    loss: float = 0
    original_loss: float = 0
    divergence: float = 0
    agreements: int = 0

    def add(self, next_tokens: Int[np.ndarray, " positions"], logits: Logits, original: Logits | None = None) -> None:
        """`next_tokens` holds the token that really came after each position."""
        rows = np.arange(len(next_tokens))
        logprobs = _logprobs(logits)
        self.tokens += len(next_tokens)
        self.loss -= float(logprobs[rows, next_tokens].sum())
        if original is not None:
            original_logprobs = _logprobs(original)
            self.original_loss -= float(original_logprobs[rows, next_tokens].sum())
            self.divergence += float((np.exp(original_logprobs) * (original_logprobs - logprobs)).sum())
            self.agreements += int((original_logprobs.argmax(-1) == logprobs.argmax(-1)).sum())

    def figures(self, compared: bool) -> dict[str, float]:
        figures = {"tokens": self.tokens, "perplexity": self._perplexity(self.loss)}
        if compared:
            figures["original_perplexity"] = self._perplexity(self.original_loss)
            figures["kl_divergence"] = self.divergence / self.tokens
            figures["top_token_agreement"] = self.agreements / self.tokens
        return figures

    def _perplexity(self, loss: float) -> float:
        try:
            return math.exp(loss / self.tokens)
        except OverflowError:
            raise ValueError(f"the mean loss is {loss / self.tokens:.0f} nats; the weights are damaged") from None
