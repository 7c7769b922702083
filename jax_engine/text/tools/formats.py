"""How models spell tool calls and reasoning, under the names of vLLM's parsers."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ToolFormat:
    """After an opener comes one call as a JSON object, or a list of them."""

    openers: tuple[str, ...] = ()
    closer: str = ""
    bare: bool = False  # Calls that begin the answer need no opener, and semicolons may part them.
    name_ends: tuple[str, ...] = ()  # With these, a call may also be its name, its id and its arguments, so parted.
    signs: tuple[str, ...] = ()  # A chat template that holds all of these asks for this format.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.name_ends)))


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = "<think>"
    closer: str = "</think>"
    assumed: bool = False  # The model always reasons, and may leave out the opener.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def after(self, prompt: str, begun: str) -> "ReasoningFormat | None":
        """What a prompt leaves to the model. `begun` is the part of the answer that it holds already.

        Nothing earlier in the prompt counts, since a user may write these markers too.
        """
        if begun:
            is_open = begun.lstrip().startswith(self.opener) and self.closer not in begun
            return replace(self, assumed=True) if is_open else None
        if prompt.rstrip().endswith(self.opener):
            return replace(self, assumed=True)
        return None if prompt.rstrip().endswith(self.closer) else self


_HERMES = ToolFormat(("<tool_call>",), "</tool_call>", signs=("</tool_call>", '"name'))
_LLAMA = ToolFormat(("<|python_tag|>",), bare=True, signs=("<|start_header_id|>", '"parameters"'))

TOOL_PARSERS = {
    "hermes": _HERMES,
    "qwen3_json": _HERMES,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": ToolFormat(("[TOOL_CALLS]",), name_ends=("[CALL_ID]", "[ARGS]"), signs=("[TOOL_CALLS]",)),
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), signs=("<|start_of_role|>", "tools")),
}
REASONING_PARSERS = {"deepseek_r1": ReasoningFormat(assumed=True), "qwen3": ReasoningFormat()}


def tool_format_of(template: str) -> ToolFormat | None:
    """The first that fits: Granite 4 keeps its elders' role markers, but calls as Hermes does."""
    return next((format for format in TOOL_PARSERS.values() if all(sign in template for sign in format.signs)), None)
