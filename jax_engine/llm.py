"""The Python API."""

import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NotRequired, Self, TypedDict

from tqdm.auto import tqdm

from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.updates import Update
from jax_engine.instance import Instance
from jax_engine.outputs import RequestMetrics, RequestOutput, request_output
from jax_engine.text.chat_template import Message
from jax_engine.text.tokenizer import Tokenizer


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | TokensPrompt | Mapping[str, Any]
_Read = tuple[str | None, object, object]  # a prompt's text, token ids and cache salt


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    listed = checks.items(name, values, checks.INT64_MAX)
    if len(listed) != count:
        raise ValueError(f"{name} has {len(listed)} items for {count} prompts")
    return listed


class _Collector:
    """Gathers one call's updates on the engine's thread, and wakes the caller only when a request has ended."""

    def __init__(self, requests: Mapping[int, Request]) -> None:
        self.ended: SimpleQueue[int] = SimpleQueue()
        self.updates: dict[int, list[Update]] = {id: [] for id in requests}
        self.metrics = {id: RequestMetrics(time.time(), 0, 0) for id in requests}
        self._open_choices = Counter({id: request.sampling.n for id, request in requests.items()})

    def __call__(self, updates: list[Update]) -> None:
        now = time.time()
        for update in updates:
            id, metrics = update.request_id, self.metrics[update.request_id]
            self.updates[id].append(update)
            metrics.first_token_time = metrics.first_token_time or now
            if update.finish_reason:
                self._open_choices[id] -= 1
                if not self._open_choices[id]:
                    metrics.finished_time = now
                    self.ended.put(id)


class LLM:
    """A model, ready to generate from any number of threads. `jax-engine generate --help` lists the settings."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._live: Instance | None = Instance(EngineConfig.from_settings({"model": model, **settings}))
        self.config = self._live.config
        self._stop = weakref.finalize(self, self._live.close)

    def __repr__(self) -> str:
        return f"LLM({self.config.model!r}, dtype={self.config.dtype!r}, max_model_len={self.config.max_model_len})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order. A lower priority runs sooner."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts, checks.INT64_MAX)
        return self._complete(listed, self._read_prompt, sampling_params, use_tqdm, priority)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        if chat_template_kwargs is not None and not isinstance(chat_template_kwargs, Mapping):
            raise ValueError(f"chat_template_kwargs must be a dict, not {checks.shown(chat_template_kwargs)}")
        tokenizer = self.get_tokenizer()
        options: dict[str, Any] = {
            "tools": tools,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
            "tokenize": False,
        }

        def read(conversation: Sequence[Message]) -> _Read:
            text = tokenizer.apply_chat_template(conversation, **options)
            return text, tokenizer.encode(text, add_special_tokens=False), None

        listed = checks.items("messages", messages, checks.INT64_MAX)
        conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
        return self._complete(conversations, read, sampling_params, use_tqdm, None)

    def get_tokenizer(self) -> Tokenizer:
        return self._instance.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the defaults, changed by the model's generation_config.json."""
        return SamplingParams(**self._instance.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        self._instance.engine.flush_cache(tenant="")
        return True

    def close(self) -> None:
        """Aborts what is running, and frees the weights and the KV pool."""
        self._stop()
        self._live = None

    @property
    def _instance(self) -> Instance:
        if self._live is None:
            raise EngineStoppedError("this LLM is closed")
        return self._live

    def _read_prompt(self, prompt: object) -> _Read:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
            raise ValueError(f"a prompt is a string or a dict with prompt_token_ids, not {checks.shown(prompt)}")
        if unknown := [key for key in fields if key not in ("prompt", "prompt_token_ids", "cache_salt")]:
            raise ValueError(f"{checks.shown(unknown[0])} in a prompt is not supported")
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if text is not None and not isinstance(text, str):
            raise ValueError(f"prompt must be a string, not {checks.shown(text)}")
        if text is None and ids is None:
            raise ValueError("prompt and prompt_token_ids cannot both be None")
        return text, self.get_tokenizer().encode(text or "") if ids is None else ids, fields.get("cache_salt")

    def _complete(
        self, prompts: Sequence[Any], read: Callable[[Any], _Read], params: Any, use_tqdm: bool, priority: Any
    ) -> list[RequestOutput]:
        instance, count = self._instance, len(prompts)
        params = self.get_default_sampling_params() if params is None else params
        each_params = (
            _one_each("sampling_params", params, count) if isinstance(params, list | tuple) else [params] * count
        )
        priorities = [0] * count if priority is None else _one_each("priority", priority, count)
        texts, requests = [], []
        for index, seed in zip(range(count), instance.spare_seeds(), strict=False):
            try:
                text, tokens, salt = read(prompts[index])
                field = "prompt_token_ids" if text is None else "the prompt"
                request = instance.door.request(
                    tokens,
                    each_params[index],
                    spare_seed=seed,
                    priority=priorities[index],
                    cache_salt=salt,
                    prompt_field=field,
                )
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}") from None
            texts.append(text)
            requests.append(request)

        ids = instance.engine.new_ids(count)
        collector = _Collector(dict(zip(ids, requests, strict=True)))
        asked = dict(zip(ids, zip(requests, texts, strict=True), strict=True))
        results = {}
        try:
            instance.engine.submit(ids, requests, collector)
            for _ in tqdm(ids, desc="Generating", unit="prompt", disable=not use_tqdm):
                id = collector.ended.get()
                updates = collector.updates.pop(id)  # They take many times the memory of the result.
                results[id] = request_output(*asked[id], updates, collector.metrics[id], instance.tokenizer.token_text)
        except BaseException:
            instance.engine.abort(ids)
            raise
        if instance.engine.failure:
            instance.engine.check_running()
        return [results[id] for id in ids]
