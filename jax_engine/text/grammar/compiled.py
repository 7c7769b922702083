"""A grammar as llguidance compiles it, within fixed limits of work."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MOST_LEXER_STATES = 50_000
DEAD_END = "NoExtension"  # how llguidance's error begins when no token can follow


def limits(states: int = MOST_LEXER_STATES, mask_fuel: int = 200_000) -> LLParserLimits:
    """Fuel is llguidance's count of a lexer's work. Each mask that is not forced refuels the lexer."""
    return LLParserLimits(
        max_items_in_row=10_000,
        max_lexer_states=states,
        step_lexer_fuel=mask_fuel,
        step_max_items=2_000_000,  # GBNF that is matched a character at a time takes about ten for each of the tokens.
        verbose_errors=False,
    )


def _cause(error: str) -> str:
    """The first line names the place and the fault, with a quotation of any length between them."""
    if error.startswith(DEAD_END):
        return "no text satisfies it"
    lines = error.removesuffix("<non-verbose/>").strip().splitlines()
    reason = next((line.removeprefix("error:") for line in lines[1:] if line.startswith("error: ")), "")
    return (lines[0] if len(lines[0]) <= 300 else f"{lines[0][:150]} ... {lines[0][-150:]}") + reason[:100]


class Compiled:
    """Proof that a grammar can begin. Making it raises a ValueError that gives the cause if it cannot."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits())
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        warnings = matcher.get_grammar_warnings()
        self.first_token = (mask & -mask).bit_length() - 1
        matcher.consume_token(self.first_token)  # llguidance tells of an exhausted lexer only when a token is consumed.
        if faults := matcher.get_error() or "\n".join(warnings):
            raise ValueError(_cause(faults))
