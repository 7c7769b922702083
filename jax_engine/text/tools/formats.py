"""Tells a model's format from its chat template, its `response_template`, or the names of vLLM's parsers."""

import logging
from functools import lru_cache

from jax_engine.text.tools.harmony import HARMONY, Harmony
from jax_engine.text.tools.inline import InlineFormat
from jax_engine.text.tools.model_format import ModelFormat
from jax_engine.text.tools.reasoning import GEMMA_CHANNEL, GRANITE_TAGS, MISTRAL_TAGS, THINK_TAGS, ReasoningFormat
from jax_engine.text.tools.syntaxes.gemma import GEMMA
from jax_engine.text.tools.syntaxes.json_objects import GRANITE, HERMES, NEMOTRON, PHI
from jax_engine.text.tools.syntaxes.llama import LLAMA
from jax_engine.text.tools.syntaxes.named_json import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    FUNCTIONARY,
    KIMI,
    MISTRAL,
    MISTRAL_LIST,
)
from jax_engine.text.tools.syntaxes.pythonic import LFM2, PYTHONIC
from jax_engine.text.tools.syntaxes.syntax import ToolSyntax
from jax_engine.text.tools.syntaxes.tagged import DEEPSEEK_V4, DEEPSEEK_V32, GLM_45, GLM_47, MINIMAX, QWEN_XML

logger = logging.getLogger(__name__)

# A template has the first syntax whose signs are all in it. The order matters, since several share a marker: Granite 4
# has the role markers of Granite 3, but writes calls as Hermes does. Llama's sign is last because it is the weakest.
_TOOL_SIGNS: tuple[tuple[tuple[str, ...], ToolSyntax | Harmony], ...] = (
    (("<parameter=",), QWEN_XML),
    (("</arg_key><arg_value>",), GLM_47),
    (("<arg_key>",), GLM_45),
    (("</tool_call>",), HERMES),
    (("<|start_of_role|>",), GRANITE),
    (("<function=",), FUNCTIONARY),
    (("[ARGS]",), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<|tool_call>",), GEMMA),
    (("<|channel|>",), HARMONY),
    (("<|tool|>",), PHI),
    (("functools[",), PHI),
    (("｜DSML｜", "function_calls"), DEEPSEEK_V32),
    (("｜DSML｜",), DEEPSEEK_V4),
    (("<｜tool▁sep｜>", "```json"), DEEPSEEK_V3),
    (("<｜tool▁sep｜>",), DEEPSEEK_V31),
    (("<|tool_call_begin|>",), KIMI),
    (("<minimax:tool_call>",), MINIMAX),
    (("<|tool_call_start|>",), LFM2),
    (("<|tool_list_start|>",), LFM2),
    (("<|im_start|>", "List of tools: ["), LFM2),
    (("<TOOLCALL>",), NEMOTRON),
    (("<|python_start|>",), PYTHONIC),
    (("[func_name1(",), PYTHONIC),  # from the instructions in Llama's pythonic templates
    (('"parameters"',), LLAMA),
)
_REASONING_SIGNS = {
    "<|channel>": GEMMA_CHANNEL,
    "[THINK]": MISTRAL_TAGS,
    "<response></response>": GRANITE_TAGS,  # from the instructions in Granite 3.3's template
    "<think>": THINK_TAGS,
    "</think>": THINK_TAGS,
}

_RESPONSE_TEMPLATE = "hf"
# Where one name has several syntaxes, the template chooses among them, and the first is the default.
TOOL_PARSERS: dict[str, tuple[ToolSyntax | Harmony, ...]] = {
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4,),
    "gemma4": (GEMMA,),
    "glm45": (GLM_45, GLM_47),
    "glm47": (GLM_47, GLM_45),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "hermes": (HERMES,),
    _RESPONSE_TEMPLATE: (),
    "kimi_k2": (KIMI,),
    "lfm2": (LFM2,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "llama4_pythonic": (PYTHONIC,),
    "mimo": (QWEN_XML,),
    "minimax_m2": (MINIMAX,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "openai": (HARMONY,),
    "phi4_mini_json": (PHI,),
    "pythonic": (PYTHONIC,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_json": (HERMES,),
    "qwen3_xml": (QWEN_XML,),
}
REASONING_PARSERS: dict[str, ReasoningFormat | Harmony | None] = {
    "deepseek_r1": ReasoningFormat(assumed=True),
    "deepseek_v3": THINK_TAGS,
    "deepseek_v4": THINK_TAGS,
    "gemma4": GEMMA_CHANNEL,
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    _RESPONSE_TEMPLATE: None,
    "holo2": THINK_TAGS,
    "kimi_k2": THINK_TAGS,
    "mimo": THINK_TAGS,
    "minimax_m2": THINK_TAGS,
    "mistral": MISTRAL_TAGS,
    "nemotron_v3": THINK_TAGS,
    "olmo3": THINK_TAGS,
    "openai_gptoss": HARMONY,
    "qwen3": THINK_TAGS,
}

_SYNTAXES = list(dict.fromkeys(syntax for _, syntax in _TOOL_SIGNS if isinstance(syntax, ToolSyntax)))
# A model writes these within its own message, so they do not frame messages as other markers do.
INLINE_MARKERS = frozenset(marker for syntax in _SYNTAXES for marker in syntax.markers) | {
    marker for tags in _REASONING_SIGNS.values() for marker in tags.markers
}


@lru_cache(maxsize=16)
def model_format(
    template: str, tool_call_parser: str | None, reasoning_parser: str | None, response_template: str | None = None
) -> ModelFormat:
    """`response_template` is the checkpoint's, as JSON. A parser's name overrules it, and it overrules the template.

    A template with no sign of a syntax gets Hermes's, which the prompt then explains.
    """
    syntax = next((syntax for signs, syntax in _TOOL_SIGNS if all(sign in template for sign in signs)), HERMES)
    reasoning = next((tags for sign, tags in _REASONING_SIGNS.items() if sign in template), None)
    format: ModelFormat = syntax if isinstance(syntax, Harmony) else InlineFormat(syntax, reasoning)
    if response_template:
        from jax_engine.text.tools.response_template.matching import format_of_response_template

        format = format_of_response_template(response_template, format, _SYNTAXES)
    elif _RESPONSE_TEMPLATE in (tool_call_parser, reasoning_parser):
        logger.warning("The checkpoint has no response_template, so the parser hf follows its chat template")
    named_syntaxes = TOOL_PARSERS[tool_call_parser] if tool_call_parser else ()
    named_reasoning = REASONING_PARSERS[reasoning_parser] if reasoning_parser else None
    if not (named_syntaxes or named_reasoning):
        return format
    if isinstance(format, InlineFormat):
        reasoning = format.reasoning
    if named_syntaxes:
        syntax = syntax if syntax in named_syntaxes else named_syntaxes[0]
    elif isinstance(format.tool_calls, ToolSyntax):
        syntax = format.tool_calls
    if isinstance(syntax, Harmony) or isinstance(named_reasoning, Harmony):
        return HARMONY
    return InlineFormat(syntax, named_reasoning or reasoning)
