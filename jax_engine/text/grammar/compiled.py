"""Compiles a grammar with llguidance, within fixed limits of work, and turns its errors into short messages."""

from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jax_engine.text.grammar.rules import GrammarError

MAX_LEXER_STATES = 50_000
DEAD_END = "NoExtension"  # how llguidance's error begins when no token can follow


def limits(states: int = MAX_LEXER_STATES, mask_fuel: int = 200_000) -> LLParserLimits:
    """Fuel is llguidance's measure of a lexer's work. Each mask that is not forced refills it to `mask_fuel`."""
    return LLParserLimits(
        max_items_in_row=10_000,
        max_lexer_states=states,
        step_lexer_fuel=mask_fuel,
        # GBNF that is matched a character at a time takes about ten items for each token of the vocabulary.
        step_max_items=2_000_000,
        verbose_errors=False,
    )


def _cause(error: str) -> str:
    """Shortens llguidance's error. Its first line has the place, a quotation of any length, and then the fault."""
    if error.startswith(DEAD_END):
        return "no text satisfies it"
    lines = error.removesuffix("<non-verbose/>").strip().splitlines()
    reason = next((line.removeprefix("error:") for line in lines[1:] if line.startswith("error: ")), "")
    first_line = lines[0] if len(lines[0]) <= 300 else f"{lines[0][:150]} ... {lines[0][-150:]}"
    return first_line + reason[:100]


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def byte_matcher(lark: str) -> LLMatcher:
    """Compiles a small grammar of our own, to ask which bytes it allows."""
    matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=limits())
    if matcher.is_error():
        lines = matcher.get_error().removesuffix("<non-verbose/>").strip().splitlines()
        reason = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), None)
        raise GrammarError(reason or f"its pattern is too complex: {lines[0][-100:]}")
    return matcher


def check_compiles(tokenizer: LLTokenizer, source: str) -> int:
    """Compiles a grammar and returns a token that may come first. Raises a ValueError with the cause if it cannot."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits())
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    warnings = matcher.get_grammar_warnings()
    first_token = (mask & -mask).bit_length() - 1  # the lowest set bit
    matcher.consume_token(first_token)  # llguidance reports an exhausted lexer only when a token is consumed.
    if faults := matcher.get_error() or "\n".join(warnings):
        raise ValueError(_cause(faults))
    return first_token
