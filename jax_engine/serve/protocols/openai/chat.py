"""/v1/chat/completions."""

from collections import Counter
from collections.abc import Sequence

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.events import content_of, reasoning_of, tool_calls_of
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.images import ImagePart
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.chat_requests import chat_request, final_text
from jax_engine.serve.protocols.choices import ChoicesHandler
from jax_engine.serve.protocols.handler import BatchLine
from jax_engine.serve.protocols.issued_ids import IdIssuer
from jax_engine.serve.protocols.logprobs import floored, prompt_logprobs
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody, Tool
from jax_engine.serve.service import Service


class ChatCompletionHandler(ChoicesHandler[ChatBody]):
    path = "/v1/chat/completions"
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        self._ids = IdIssuer()  # `raw_requests` replaces it with the conversation's.
        self._tool_calls_sent: Counter[int] = Counter()  # by choice
        self._final_text = ""  # the final message's text, if it is to be echoed

    def image_parts(self) -> Sequence[ImagePart]:
        return self.body.image_parts()

    def raw_requests(self) -> Sequence[RawRequest]:
        body = self.body
        conversation = body.conversation(self.tokenizer.named_tokens)
        if body.echo:
            self._final_text = final_text(conversation, "messages", "echoed")
            self._repeats_prompt |= bool(self._final_text)
        structure_fields = [name for name in ("structured_outputs", "response_format") if getattr(body, name)]
        past_ids = [tool_call.id for message in reversed(body.messages) for tool_call in message.tool_calls or ()]
        raw_request, self._ids = chat_request(
            self,
            conversation,
            self._params(),
            prompt_field="messages",
            structure_field=" with ".join(structure_fields),
            cache_key=body.prompt_cache_key,
            past_ids=past_ids if past_ids or body.tools else None,
            add_special_tokens=body.add_special_tokens,
            echoed_characters=len(self._final_text),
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

    def usage(self, prompt: int, generated: int, cached: int, reasoning: int) -> Json:
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        return super().usage(prompt, generated, cached, reasoning) | details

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

    def _prompt_ids(self) -> Sequence[int] | None:
        return self.requests[0].prompt if self.body.return_token_ids else None

    def _message_delta(self, update: Update) -> Json:
        """The delta for an update. An unstreamed message is the delta of one update that holds the whole choice."""
        content = content_of(update.events)
        delta: Json = {"content": content}
        if self.is_first(0, update):
            delta = {"role": "assistant", "content": self._final_text + content}
        if self.body.include_reasoning and (reasoning := reasoning_of(update.events)):
            delta["reasoning"] = reasoning
        for tool_call in tool_calls_of(update.events):
            numbered = {"index": self._tool_calls_sent[update.choice], **tool_call.as_json(self._ids.new("call"))}
            delta.setdefault("tool_calls", []).append(numbered)
            self._tool_calls_sent[update.choice] += 1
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
