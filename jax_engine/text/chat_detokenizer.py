"""Turns the tokens of a chat's answer into text and events, on the engine's thread."""

from collections.abc import Sequence

from jax_engine.core.events import Event, content_of
from jax_engine.core.request.sampling import Sampling
from jax_engine.text.detokenizer import answer_decoder
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.stops import StopFilter
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.answer_format import AnswerFormat


class ChatDetokenizer:
    """Parses an answer a token at a time, since where it stops and what its tokens count as both depend on its parts.

    A stop string ends the answer only in the content. One that holds a marker, such as "</think>", could never be found
    there, so it is looked for in all that the model writes.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        format: AnswerFormat,
        text_is_content: bool,
        prompt: tuple[int, ...],
        sampling: Sampling,
    ) -> None:
        """The text is all that the model writes, or with `text_is_content` only the content."""
        self.reasoning_tokens = 0
        self.events: Sequence[Event] = ()
        special_markers = {id: text for text, id in format.special_tokens.items()}
        self._decoder = answer_decoder(tokenizer, prompt, sampling, special_markers.keys())
        # The parser needs the special tokens that are markers, but the text skips them like any other.
        self._skipped = special_markers if sampling.skip_special_tokens else {}
        markers = format.markers if sampling.stop else ()
        marker_stops = [stop for stop in sampling.stop if any(marker in stop for marker in markers)]
        content_stops = [stop for stop in sampling.stop if stop not in marker_stops]
        include = sampling.include_stop_str_in_output
        self._marker_stops = StopFilter.of(marker_stops, include)
        self._text_stops = StopFilter.of(sampling.stop, include)
        self._writer = EventWriter(StopFilter.of(content_stops, include), format.max_tool_calls)
        self._parser = format.parser(self._writer)
        self._text_is_content = text_is_content
        self._tokens_left = sampling.max_tokens
        self._is_finished = False

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        self._tokens_left -= 1
        writer = self._writer
        writer.may_stop = may_stop
        text = parsed = self._decoder.push(token)
        stop = None
        if self._marker_stops:
            parsed, stop = self._marker_stops.push(text, may_stop)
        was_reasoning = writer.is_reasoning
        self._parser.push(parsed, last=stop is not None)
        self.reasoning_tokens += was_reasoning or writer.is_reasoning
        if (stop := writer.stop or stop) is not None:
            writer.finish()
            self._is_finished = True
        if token in self._skipped:
            text = text.removesuffix(self._skipped[token])
        return self._hand_over(text, stop), stop

    def flush(self) -> str:
        if self._is_finished:
            self.events = ()
            return ""
        self._is_finished = True
        text = self._decoder.flush()
        held = self._marker_stops.release() if self._marker_stops else ""
        self._parser.push(held + text, last=True, is_cut_off=self._tokens_left <= 0)
        self._writer.finish()
        return self._hand_over(text, self._writer.stop)

    def _hand_over(self, text: str, stop: str | None) -> str:
        """Sets `events`, and returns the text that can be sent with them."""
        self.events = self._writer.take_events()
        if self._text_is_content:
            return content_of(self.events)
        if not self._text_stops:
            return text
        if stop is not None:
            return self._text_stops.cut(text, stop)
        text, _ = self._text_stops.push(text, may_stop=False)
        return text + self._text_stops.release() if self._is_finished else text
