"""What a job asks about each row, and the columns that the answer fills: a text, and each field of the schema."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jax_engine.api.chats import ChatOptions, ChatReader
from jax_engine.api.instance import ModelInstance
from jax_engine.api.prompts import Tokenization, TokenizedPrompt
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.events import content_of, reasoning_of
from jax_engine.core.request.sampling import SamplingParams, kept_prompt_tokens
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.core.request.types import Adapter, Request
from jax_engine.core.updates import Update
from jax_engine.serve.batch.line_runner import clock
from jax_engine.serve.batch.lines import SIMPLE_PROMPT_TOKENS
from jax_engine.serve.batch.tables.cells import Cells, Kind, listed
from jax_engine.serve.batch.tables.fields import SchemaFields
from jax_engine.serve.batch.tables.options import RowOptions
from jax_engine.serve.batch.tables.prompts import PromptColumns, RowPrompt
from jax_engine.serve.batch.tables.sampling import SamplingColumns
from jax_engine.text.chat import ChatSettings
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import model_format
from jax_engine.text.tools.inline import InlineFormat

_COUNT_KINDS: dict[str, Kind] = {"finish_reason": "text", "num_generated_tokens": "integer"}
_OWN_NAMES = ("generated_text", "generated_reasoning", "generated_tokens", *_COUNT_KINDS)
_NO_CHAT_TEMPLATE = "{} has no chat template; set raw to continue the filled prompt template as it is, or give one"


class Answer(NamedTuple):
    """One row's result. A row that failed keeps whatever cells it has."""

    cells: Cells  # by the names in `Task.kinds`; one that is left out is null
    error: str | None = None
    field: str | None = None  # the column or option at fault, if one is
    prompt_tokens: int = 0
    update: Update | None = None  # if it reached the engine


def check_unused(added: Iterable[str], columns: Collection[str], prefix_option: str) -> None:
    """`added` are the columns that a job would write."""
    if taken := [name for name in added if name in columns]:
        raise ValueError(
            f"the table already has the column {listed(taken)}, which the job would write; "
            f"give the new columns a prefix with {prefix_option}"
        )


def check_schema(options: RowOptions) -> None:
    """Compiles the schema's grammar, which needs no model."""
    from jax_engine.text.grammar.trial import try_structure

    if options.json_schema:
        try:
            try_structure(check_structure(StructuredOutputsParams(json=options.json_schema)))
        except InvalidRequestError as error:
            raise error.renamed("the schema") from None


def _may_reason(tokenizer: Tokenizer, chat: ChatSettings) -> bool:
    template = chat.template or tokenizer.chat_template or ""
    format = model_format(template, chat.tool_call_parser, chat.reasoning_parser, tokenizer.response_template)
    return not isinstance(format, InlineFormat) or format.reasoning is not None


class Task:
    """Making one needs no weights, and raises ValueError if the options, the model and the columns do not agree.

    `defaults` are arguments of `SamplingParams`, which overrule the model's and give way to a row's.
    """

    needed: list[str]  # the columns that it reads
    kinds: dict[str, Kind]  # of the columns that it fills

    def __init__(
        self,
        options: RowOptions,
        columns: Collection[str],
        tokenizer: Tokenizer,
        chat: ChatSettings,
        defaults: Mapping[str, Any],
        model_names: Collection[str] = (),
        prompt_tokens: int = SIMPLE_PROMPT_TOKENS,
    ) -> None:
        """With `model_names`, rows are requests. `prompt_tokens` is the max_tokens of a raw prompt that has none."""
        self._prompts = PromptColumns(options, columns)
        self._sampling = SamplingColumns(columns, requests=bool(model_names))
        if self._prompts.is_always_chat and not (chat.template or tokenizer.chat_template):
            raise ValueError(_NO_CHAT_TEMPLATE.format(tokenizer.name_or_path))
        self._options = options
        self._chat = chat
        self._model_names = model_names
        self._prompt_tokens = prompt_tokens
        self._defaults = dict(defaults)
        if options.truncate_prompt_tokens is not None:
            self._defaults["truncate_prompt_tokens"] = options.truncate_prompt_tokens
        self._fields = SchemaFields(json.loads(options.json_schema)) if options.json_schema else None
        if options.json_schema:
            self._check_unstructured(defaults)
            self._defaults["structured_outputs"] = StructuredOutputsParams(json=options.json_schema)
        field_kinds = self._fields.kinds if self._fields else {}
        if taken := [name for name in field_kinds if name in _OWN_NAMES]:
            raise ValueError(f"the schema's field {listed(taken)} has the name of a column of ours; rename the field")
        self.needed = [*self._prompts.names, *self._sampling.names]
        self.kinds = {**field_kinds, "generated_text": "text"}
        if self._prompts.may_chat and _may_reason(tokenizer, chat):
            self.kinds["generated_reasoning"] = "text"
        self.kinds |= _COUNT_KINDS

    def start(self, instance: ModelInstance, date: str | None) -> None:
        """Raises for an option that would fail every row. `date` is what a chat template takes for today."""
        self._instance = instance
        self._encoder = instance.prompt_encoder
        self._adapter = instance.adapters.get(self._options.adapter or "")
        chat_options = ChatOptions(chat_template=self._chat.template, chat_template_kwargs=clock(date))
        self._read_chat = ChatReader(instance, self._chat, chat_options, Tokenization())
        given = {**instance.sampling_defaults, **self._defaults}
        lengths = {False: self._prompt_tokens, True: None}  # This and the next two are by `is_chat`.
        self._params = {is_chat: SamplingParams(**{"max_tokens": most, **given}) for is_chat, most in lengths.items()}
        self._validated = {is_chat: instance.validator.check(params) for is_chat, params in self._params.items()}
        kept_prompt_tokens(given.get("truncate_prompt_tokens"), instance.limits.max_model_len)
        instance.validator.request([0], self._validated[False], spare_seed=0)

    def request(self, row: Cells, seed: int) -> Request:
        """Raises InvalidRequestError for a row that cannot be asked. `seed` serves a row that has none."""
        prompt = self._prompts.read(row)
        params = shared = self._params[prompt.is_chat]
        if own := self._sampling.read(row):
            self._check_unstructured(own)
            params = replace(shared, **own)
        if params.n != 1:
            message = f"n must be 1, not {checks.shown(params.n)}, since a row has one answer; repeat the row"
            raise InvalidRequestError("n", message)
        tokenized = self._tokenize(prompt, params)
        return self._instance.validator.request(
            tokenized.tokens,
            self._validated[prompt.is_chat] if tokenized.params is shared else tokenized.params,
            spare_seed=seed,
            prompt_field=prompt.field,
            detokenizer=tokenized.detokenizer,
            adapter=self._adapter_of(row),
            images=tokenized.images,
        )

    def answer(self, update: Update) -> Answer:
        """`update` is a whole choice that the engine did not fail."""
        text = content_of(update.events) if update.events else update.text
        cells = {
            "generated_text": text,
            "generated_reasoning": reasoning_of(update.events) or None,
            "finish_reason": update.finish_reason,
            "num_generated_tokens": len(update.token_ids),
        }
        try:
            return Answer(cells | self._fields.cells(text, update.finish_reason) if self._fields else cells)
        except InvalidRequestError as error:
            return Answer(cells, error.message)

    def _check_unstructured(self, params: Mapping[str, Any]) -> None:
        if self._options.json_schema and params.get("structured_outputs"):
            message = "structured_outputs and the job's schema cannot both give the answer's form"
            raise InvalidRequestError("structured_outputs", message)

    def _tokenize(self, prompt: RowPrompt, params: SamplingParams) -> TokenizedPrompt:
        if prompt.is_chat:
            try:
                return self._read_chat(prompt.content, params)
            except checks.PromptTooLongError as error:
                raise InvalidRequestError(prompt.field, error.message.replace("messages", prompt.field)) from None
        keep = kept_prompt_tokens(params.truncate_prompt_tokens, self._encoder.limit.max_model_len)
        tokens = self._encoder.encode(prompt.content, prompt.field, True, keep)
        return TokenizedPrompt(prompt.field, None, tokens, params)

    def _adapter_of(self, row: Cells) -> Adapter | None:
        name = row.get(self._sampling.model) if self._sampling.model else None
        if name in (None, ""):
            return self._adapter
        if not (adapter := self._instance.adapters.get(str(name))) and name not in self._model_names:
            message = f"the model {checks.shown(name)} is neither this one nor an adapter in --lora-modules"
            raise InvalidRequestError("model", message)
        return adapter
