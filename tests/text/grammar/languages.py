"""The texts that a structure lets through, explored a byte at a time."""

from llguidance import LLMatcher, LLTokenizer

from jax_engine import StructuredOutputsParams
from jax_engine.core.request.structure import check_structure
from jax_engine.text.grammar.trial import try_structure

BYTES = LLTokenizer("byte")
CLOSERS = b'"]}),'


class Language:
    """The set of texts that a structure accepts. It supports `in` and random sampling."""

    def __init__(self, tokenizer=BYTES, **structure):
        self.source = try_structure(check_structure(StructuredOutputsParams(**structure)))
        self.start = LLMatcher(tokenizer, self.source, log_level=0)

    def __contains__(self, text):
        matcher = self.start.deep_copy()
        return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()

    def sample(self, rng, liked=b"", longest=400):
        """Returns a random text, or None if it runs too long. It asserts that the walk meets no dead end."""
        matcher = self.start.deep_copy()
        text = bytearray()
        while len(text) < longest:
            bias = matcher.compute_logit_bias()
            allowed = [byte for byte in range(255) if bias[byte]]
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                return text.decode()
            assert allowed, (text, matcher.get_error())
            preferred = [byte for byte in rng.choice([CLOSERS, liked, liked, b""]) if bias[byte]]
            # Repeating a digit is what leads to the edge of a range.
            text.append(
                text[-1] if text and bias[text[-1]] and rng.random() < 0.3 else rng.choice(preferred or allowed)
            )
            assert matcher.consume_token(text[-1]), (text, matcher.get_error())
        return None

    def samples(self, rng, count, liked=b"", longest=400):
        return [text for _ in range(count) if (text := self.sample(rng, liked, longest)) is not None]
