"""A model that may write only what an answer's grammar allows, on a byte-level tokenizer with a family's markers."""

import json
from functools import cache

import numpy as np
from llguidance import LLMatcher

from jax_engine.core.request.structure import check_structure
from jax_engine.text.chat_detokenizer import ChatDetokenizer
from jax_engine.text.conversation import Conversation
from jax_engine.text.grammar.compiled import limits
from jax_engine.text.grammar.trial import try_structure
from jax_engine.text.grammar.vocabulary import grammar_tokenizer
from jax_engine.text.tools.answer_format import answer_format
from tests.text import families
from tests.text.tools.answers import parts, sampling


def tokenizer_with(special, folder):
    family = families.byte_level()
    family.library.add_special_tokens(list(special))
    return family.load(folder)


class Constrained:
    """The answers to one conversation."""

    def __init__(self, format, tokenizer, structure=None, prompt="", **fields):
        self.tokenizer = tokenizer
        self.answer = answer_format(format, Conversation(messages=[], **fields), structure, prompt, "", tokenizer)
        self._encode = cache(tokenizer.encode_piece)
        self._size = len(tokenizer.get_vocab())
        self._ends = {tokenizer.eos_token_id, *self.answer.turn_end_ids}
        vocabulary = grammar_tokenizer(tokenizer, self._size, {tokenizer.eos_token_id})
        # Without forcing, any spelling of forced text is allowed, which is more than a real model can try.
        lark = json.loads(try_structure(check_structure(self.answer.structure)))["grammars"][0]["lark_grammar"]
        self._start = LLMatcher(vocabulary, lark + '\n%llguidance {"no_forcing": true}', log_level=0, limits=limits())

    def parse(self, tokens, is_cut_off=False):
        options = sampling(len(tokens) if is_cut_off else len(tokens) + 1)
        detokenizer = ChatDetokenizer(self.tokenizer, self.answer, False, (), options)
        events = []
        for token in tokens:
            detokenizer.push(token, True)
            events += detokenizer.events
        detokenizer.flush()
        return parts([*events, *detokenizer.events])

    def says(self, text):
        """The parts of this answer, or None if the grammar forbids it."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        tokens = tokens[: next((index for index, token in enumerate(tokens) if token in self._ends), None)]
        matcher = self._start.deep_copy()
        is_allowed = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        return self.parse(tokens) if is_allowed else None

    def sample(self, rng, scraps, moves=60):
        """Tries to write scraps, with special tokens or spelt out. Returns the tokens, and whether they are cut off."""
        matcher = self._start.deep_copy()
        tokens = []
        for _ in range(moves):
            if matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.04):
                return tokens, False
            for scrap in rng.choices(scraps, k=6):
                wanted = list(scrap.encode()) if rng.random() < 0.3 else self._encode(scrap)  # A byte is its own id.
                if count := matcher.validate_tokens(wanted):
                    tokens += wanted[:count]
                    assert matcher.consume_tokens(wanted[:count])
                    break
            tokens += self._fill(matcher, rng)
        return tokens, True

    def _fill(self, matcher, rng):
        """Writes on at random for as long as there is little choice."""
        tokens = []
        while not matcher.is_accepting() and len(tokens) < 60:
            bias = matcher.compute_logit_bias()
            if len(bias) - bias.count(0) > 100:
                break
            allowed = np.flatnonzero(np.frombuffer(bias, np.uint8)[: self._size]).tolist()
            assert allowed, matcher.get_error()
            tokens.append(rng.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        return tokens
