"""/v1/chat/completions."""

import secrets
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.logprobs import floored, prompt_logprobs
from jax_engine.serve.protocols.openai.chat_answer import AnswerFormat, reconcile
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody, Tool
from jax_engine.serve.service import Service
from jax_engine.text.messages import text_of
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS, ReasoningFormat, ToolFormat, tool_format_of
from jax_engine.text.tools.splitter import Splitter, ToolCall


def _tool_call_json(tool_call: ToolCall) -> Json:
    """The id has nine letters and digits, since Mistral's templates accept no other in a history."""
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": id, "type": "function", "function": tool_call._asdict()}


class ChatCompletionHandler(RouteHandler[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        self._splitters: dict[int, Splitter] = {}  # by choice; `raw_requests` replaces it with a defaultdict
        self._tool_calls_sent: Counter[int] = Counter()  # by choice
        self._final_text = ""  # the final message's text, if it is to be echoed

    def raw_requests(self) -> Sequence[RawRequest]:
        body = self.body
        truncates = body.truncate_prompt_tokens is not None
        prompt = body.render(self.service, self.service.preprocessor.encoder, truncates)
        final = body.messages[-1]
        final_text = text_of(final.for_template()["content"], "messages") if final.role == "assistant" else ""
        if body.echo and final_text:
            self._final_text = final_text
            self._repeats_prompt = True
        params = self._params()
        tools = body.callable_tools()
        reasoning = self._reasoning_format(prompt.text, final_text if body.continue_final_message else "")
        tool_calls = self._tool_format() if tools else None
        requested = AnswerFormat(params.structured_outputs, reasoning, tool_calls)
        structure, reasoning, tool_calls, prefill = reconcile(requested, body, self.tokenizer)
        if tool_calls and not structure and any(tool.function.strict for tool in body.tools):
            raise InvalidRequestError(
                "tools", "tools cannot be strict under tool_choice 'auto'; drop strict, or require or name a tool"
            )
        params.structured_outputs = structure
        self._splitters = defaultdict(partial(Splitter, reasoning, tool_calls, tools))
        # The fields that the structure was built from, for an error to name.
        sources = {
            "structured_outputs": body.structured_outputs,
            "response_format": body.response_format and not body.must_call_tool,
            "tools": tool_calls,
        }
        raw_request = body.raw_request(
            prompt.followed_by(prefill),
            params,
            prompt_field="messages",
            structure_field=" with ".join(name for name, is_used in sources.items() if is_used),
            add_special_tokens=body.add_special_tokens,
            echoed_characters=len(self._final_text),
            markers=[marker for format in (reasoning, tool_calls) if format for marker in format.markers],
        )
        return [raw_request]

    def choice(self, index: int, answer: Update) -> Json:
        delta = self._message_delta(answer)
        for tool_call in delta.get("tool_calls", ()):
            del tool_call["index"]
        message = {"reasoning": None, **delta}
        if not message["content"] and (message["reasoning"] or "tool_calls" in message):
            message["content"] = None
        return self._choice_json(answer, message=message)

    def delta(self, index: int, update: Update) -> Json:
        return self._choice_json(update, delta=self._message_delta(update))

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        logprobs = prompt_logprobs(answers[0][0].prompt_logprobs, self.tokenizer.token_text)
        return {**super().response(answers), "prompt_logprobs": logprobs, "prompt_token_ids": self._prompt_ids()}

    def chunk(self, index: int, update: Update) -> Json:
        first = {} if self._generated else {"prompt_token_ids": self._prompt_ids()}
        return super().chunk(index, update) | first

    def _params(self) -> SamplingParams:
        body = self.body
        max_logprobs = self.service.instance.limits.max_logprobs
        top = checks.integer("top_logprobs", body.top_logprobs, 0, max_logprobs)
        if top and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        if body.stream and body.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs", "prompt_logprobs cannot be streamed")
        limits = (body.max_completion_tokens, body.max_tokens, self.defaults.get("max_tokens"))
        max_tokens = next((limit for limit in limits if limit is not None), None)
        return body.params(self.defaults, max_tokens=max_tokens, logprobs=top if body.logprobs else None)

    def _tool_format(self) -> ToolFormat | None:
        name = self.service.config.tool_call_parser
        return TOOL_PARSERS[name] if name else tool_format_of(self.body.template(self.service))

    def _reasoning_format(self, prompt: str, continued_text: str) -> ReasoningFormat | None:
        name = self.service.config.reasoning_parser
        return REASONING_PARSERS[name].after(prompt, continued_text) if name else None

    def _prompt_ids(self) -> Sequence[int] | None:
        return self.requests[0].prompt if self.body.return_token_ids else None

    def _message_delta(self, update: Update) -> Json:
        """The delta for an update. An unstreamed message is the delta of one update that holds the whole choice."""
        body = self.body
        choice = update.choice
        parts = self._splitters[choice].push(update.text, last=update.finish_reason is not None)
        if update.finish_reason:
            del self._splitters[choice]  # It holds the answer's text.
        content = "".join(parts.content)
        delta: Json = {"content": content}
        if self.is_first(0, update):
            delta = {"role": "assistant", "content": self._final_text + content}
        if parts.reasoning and body.include_reasoning:
            delta["reasoning"] = "".join(parts.reasoning)
        for tool_call in parts.calls:
            if body.parallel_tool_calls or not self._tool_calls_sent[choice]:
                numbered = {"index": self._tool_calls_sent[choice], **_tool_call_json(tool_call)}
                delta.setdefault("tool_calls", []).append(numbered)
                self._tool_calls_sent[choice] += 1
        return delta

    def _choice_json(self, update: Update, **content: Json) -> Json:
        """As at OpenAI, the finish reason stays "stop" when `tool_choice` names the tool."""
        body = self.body
        is_named = isinstance(body.tool_choice, Tool)
        called_tools = update.finish_reason == "stop" and self._tool_calls_sent[update.choice] and not is_named
        return {
            "index": update.choice,
            **content,
            "logprobs": {"content": map(self._position_json, update.logprobs)} if body.logprobs else None,
            "finish_reason": "tool_calls" if called_tools else update.finish_reason,
            "stop_reason": update.stop_reason,
            "token_ids": update.token_ids if body.return_token_ids else None,
        }

    def _position_json(self, position: TokenLogprobs) -> Json:
        top = [self._token_json(token, logprob) for token, logprob in position.top]
        return {**self._token_json(position.token, position.logprob), "top_logprobs": top}

    def _token_json(self, token: int, logprob: float) -> Json:
        token_bytes = self.tokenizer.token_bytes(token, skip_special_tokens=False)
        text = f"token_id:{token}" if self.body.return_tokens_as_token_ids else token_bytes.decode(errors="replace")
        return {"token": text, "logprob": floored(logprob), "bytes": list(token_bytes)}
