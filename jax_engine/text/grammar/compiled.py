"""A grammar as llguidance compiles it, within fixed limits of work."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(max_items_in_row=10_000, max_lexer_states=50_000, verbose_errors=False)
DEAD_END = "NoExtension"  # how llguidance's error begins when no token can follow


def _cause(error: str) -> str:
    """The first line names the place and the fault, with a quotation of any length between them."""
    if error.startswith(DEAD_END):
        return "no text satisfies it"
    lines = error.removesuffix("<non-verbose/>").strip().splitlines()
    reason = next((line.removeprefix("error:") for line in lines[1:] if line.startswith("error: ")), "")
    return (lines[0] if len(lines[0]) <= 300 else f"{lines[0][:150]} ... {lines[0][-150:]}") + reason[:100]


class Compiled:
    """Its matchers share one lexer, which is built as they run. It speeds them all up, until one takes it too far."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._start = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        mask = int.from_bytes(self._start.compute_bitmask(), "little")
        self._first_token = (mask & -mask).bit_length() - 1
        if faults := self.fault() or "\n".join(self._start.get_grammar_warnings()):
            raise ValueError(_cause(faults))

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def fault(self) -> str:
        """Empty until the lexer is exhausted. llguidance tells that only when a token is consumed."""
        probe = self.matcher()
        probe.consume_token(self._first_token)
        return probe.get_error()
