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
from jax_engine.serve.protocols.logprobs import floored, prompt_logprobs
from jax_engine.serve.protocols.openai.chat_answer import AnswerForm, reconciled
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody, Tool
from jax_engine.serve.protocols.translation import Translation
from jax_engine.serve.service import Service
from jax_engine.text.messages import text_of
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS, ReasoningFormat, ToolFormat, tool_format_of
from jax_engine.text.tools.splitter import Splitter, ToolCall


def _call_json(call: ToolCall) -> Json:
    """Mistral's templates take back only ids of nine letters and digits, and the others take any."""
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": id, "type": "function", "function": call._asdict()}


class Chat(Translation[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        self._splitters: dict[int, Splitter] = {}  # by choice; `asks` says how to make one
        self._calls: Counter[int] = Counter()
        self._final_text = ""  # to echo

    def asks(self) -> Sequence[RawRequest]:
        body = self.body
        truncates = body.truncate_prompt_tokens is not None
        prompt = body.render(self.service, self.service.preparer.encoder, truncates)
        final = body.messages[-1]
        final_text = text_of(final.for_template()["content"], "messages") if final.role == "assistant" else ""
        if body.echo and final_text:
            self._final_text, self._repeats_prompt = final_text, True
        params, tools = self._params(), body.callable_tools()
        reasoning = self._reasoning_format(prompt.text, final_text if body.continue_final_message else "")
        calls = self._tool_format() if tools else None
        form = reconciled(AnswerForm(params.structured_outputs, reasoning, calls), body, self.tokenizer)
        if form.calls and not form.structure and any(tool.function.strict for tool in body.tools):
            raise InvalidRequestError(
                "tools", "tools cannot be strict under tool_choice 'auto'; drop strict, or require or name a tool"
            )
        params.structured_outputs = form.structure
        self._splitters = defaultdict(partial(Splitter, form.reasoning, form.calls, tools))
        sources = {
            "structured_outputs": body.structured_outputs,
            "response_format": body.response_format and not body.must_call,
            "tools": form.calls,
        }
        ask = body.ask(
            prompt.followed_by(form.prefill),
            params,
            prompt_field="messages",
            structure_field=" with ".join(name for name, given in sources.items() if given),
            add_special_tokens=body.add_special_tokens,
            echoed_characters=len(self._final_text),
            markers=[marker for format in (form.reasoning, form.calls) if format for marker in format.markers],
        )
        return [ask]

    def choice(self, index: int, answer: Update) -> Json:
        delta = self._said(answer)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"reasoning": None, **delta}
        if not message["content"] and (message["reasoning"] or "tool_calls" in message):
            message["content"] = None
        return self._choice(answer, message=message)

    def delta(self, index: int, update: Update) -> Json:
        return self._choice(update, delta=self._said(update))

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        scores = prompt_logprobs(answers[0][0].prompt_logprobs, self.tokenizer.token_text)
        return {**super().response(answers), "prompt_logprobs": scores, "prompt_token_ids": self._prompt_ids()}

    def chunk(self, index: int, update: Update) -> Json:
        first = {} if self._generated else {"prompt_token_ids": self._prompt_ids()}
        return super().chunk(index, update) | first

    def _params(self) -> SamplingParams:
        body, most = self.body, self.service.instance.limits.max_logprobs
        top = checks.integer("top_logprobs", body.top_logprobs, 0, most)
        if top and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        if body.stream and body.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs", "prompt_logprobs cannot be streamed")
        limits = (body.max_completion_tokens, body.max_tokens, self.defaults.get("max_tokens"))
        longest = next((limit for limit in limits if limit is not None), None)
        return body.params(self.defaults, max_tokens=longest, logprobs=top if body.logprobs else None)

    def _tool_format(self) -> ToolFormat | None:
        name = self.service.config.tool_call_parser
        return TOOL_PARSERS[name] if name else tool_format_of(self.body.template(self.service))

    def _reasoning_format(self, prompt: str, begun: str) -> ReasoningFormat | None:
        name = self.service.config.reasoning_parser
        return REASONING_PARSERS[name].after(prompt, begun) if name else None

    def _prompt_ids(self) -> Sequence[int] | None:
        return self.requests[0].prompt if self.body.return_token_ids else None

    def _said(self, update: Update) -> Json:
        """A whole message is the delta of a choice's only update."""
        body, choice = self.body, update.choice
        parts = self._splitters[choice].push(update.text, last=update.finish_reason is not None)
        if update.finish_reason:
            del self._splitters[choice]  # It holds the answer's text.
        content = "".join(parts.content)
        delta: Json = {"content": content}
        if self.is_first(0, update):
            delta = {"role": "assistant", "content": self._final_text + content}
        if parts.reasoning and body.include_reasoning:
            delta["reasoning"] = "".join(parts.reasoning)
        for call in parts.calls:
            if body.parallel_tool_calls or not self._calls[choice]:
                delta.setdefault("tool_calls", []).append({"index": self._calls[choice], **_call_json(call)})
                self._calls[choice] += 1
        return delta

    def _choice(self, update: Update, **said: Json) -> Json:
        """OpenAI ends a call of a named tool with "stop"."""
        body = self.body
        called = (
            update.finish_reason == "stop" and self._calls[update.choice] and not isinstance(body.tool_choice, Tool)
        )
        return {
            "index": update.choice,
            **said,
            "logprobs": {"content": map(self._position, update.logprobs)} if body.logprobs else None,
            "finish_reason": "tool_calls" if called else update.finish_reason,
            "stop_reason": update.stop_reason,
            "token_ids": update.token_ids if body.return_token_ids else None,
        }

    def _position(self, score: TokenLogprobs) -> Json:
        return {**self._token(score.token, score.logprob), "top_logprobs": [self._token(*each) for each in score.top]}

    def _token(self, token: int, logprob: float) -> Json:
        spelt = self.tokenizer.token_bytes(token, skip_special_tokens=False)
        text = f"token_id:{token}" if self.body.return_tokens_as_token_ids else spelt.decode(errors="replace")
        return {"token": text, "logprob": floored(logprob), "bytes": list(spelt)}
