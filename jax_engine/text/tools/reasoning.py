"""The tags around a model's reasoning."""

from dataclasses import dataclass, replace

_PROMPT_END = 256  # characters


@dataclass(frozen=True)
class ReasoningFormat:
    """The reasoning comes first in an answer, between these tags."""

    opener: str = "<think>"
    closer: str = "</think>"
    assumed: bool = False  # The reasoning has begun, or the model always reasons and may leave out the opener.
    is_over: bool = False  # The prompt closed it, though the model may open it again.
    reopens: bool = False  # whether the model is known to do so
    content_tags: tuple[str, ...] = ()  # an opener and a closer that the model puts around the content that follows

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.content_tags

    def after(self, prompt: str, begun: str) -> "ReasoningFormat | None":
        """Returns the format to expect after this prompt, or None if no reasoning can follow.

        The prompt may already have opened or closed the reasoning. `begun` is the part of the answer that the prompt
        already holds. Nothing earlier in the prompt counts, since a user may write these markers too.
        """
        if begun:
            before = prompt.rstrip().removesuffix(begun.strip()).rstrip()
            was_opened = before.endswith(self.opener) or begun.lstrip().startswith(self.opener)
            return replace(self, assumed=True) if was_opened and self.closer not in begun else None
        end = prompt[-_PROMPT_END:].rstrip()
        if end.endswith(self.opener):
            return replace(self, assumed=True)
        if end.endswith(self.closer):
            return replace(self, is_over=True) if self.reopens else None
        return self


THINK_TAGS = ReasoningFormat()
GRANITE_TAGS = ReasoningFormat(content_tags=("<response>", "</response>"))
MISTRAL_TAGS = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", reopens=True)
