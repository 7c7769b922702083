"""The Python API."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from jax_engine.api import exporting, lifecycle, pooled_outputs
from jax_engine.api.adapters import LoRARequest
from jax_engine.api.chats import ChatOptions, ChatReader, chat_settings, listed_conversations
from jax_engine.api.embedding import PoolingParams
from jax_engine.api.instance import ModelInstance
from jax_engine.api.outputs import RequestOutput
from jax_engine.api.pooled_outputs import EmbeddingRequestOutput, ScoringRequestOutput
from jax_engine.api.prompts import Prompt, PromptRequest, listed_prompts, make_requests, read_prompt, read_tokenization
from jax_engine.api.streams import Stream, acomplete, complete
from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.core.engine import EngineStoppedError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.text.messages import Message
from jax_engine.text.transformers_tokenizer import TransformersTokenizer

if TYPE_CHECKING:
    from flax import nnx
    from jax.sharding import Mesh

    from jax_engine.api.forward import Forward
    from jax_engine.weights.adapters.adapter import Adapter

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # one for all the prompts, or one for each


class LLM:
    """A model, ready to generate from any number of threads. `jax-engine generate --help` lists the settings."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        mesh: "Mesh | None" = None,
        weights: Mapping[Any, Any] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        **settings: Any,
    ) -> None:
        """With `mesh`, it runs on those devices. With `weights`, it copies them instead of reading the checkpoint.

        The parsers have vLLM's names, and overrule the syntax that the chat template shows.

        On several hosts, this returns only on the first. The others stay here to run its steps until it closes.
        """
        self._chat_settings = chat_settings(tool_call_parser, reasoning_parser)
        if settings.get("tensor_parallel_size") is None:
            settings["tensor_parallel_size"] = getattr(mesh, "size", None)
        config = EngineConfig.from_settings({"model": model, **settings})
        self._live: ModelInstance | None = ModelInstance(config, mesh=mesh, weights=weights)
        self.config = self._live.config
        self._mesh = mesh
        self._architecture = self._live.runner.programs.architecture
        self._stop = weakref.finalize(self, self._live.close)

    def __repr__(self) -> str:
        shown = ("dtype", "quantization", "max_model_len", "tensor_parallel_size", "kernel_backend")
        values = [f"{name}={value!r}" for name in shown if (value := getattr(self.config, name)) is not None]
        state = "closed" if self._live is None else "asleep" if self._live.runner.asleep else "ready"
        version = "" if self._live is None else f", weight version {self._live.weight_version}"
        return f"<LLM({self.config.model!r}, {', '.join(values)}): {state}{version}>"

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
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order. A lower priority runs sooner."""
        build_requests = self._request_builder(
            listed_prompts(prompts), sampling_params, tokenization_kwargs, lora_request, priority
        )
        return complete(self._instance, build_requests(), use_tqdm)

    async def agenerate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, without blocking the event loop. Cancelling it aborts its requests."""
        build_requests = self._request_builder(
            listed_prompts(prompts), sampling_params, tokenization_kwargs, lora_request, priority
        )
        requests = await asyncio.to_thread(build_requests)
        return await acomplete(self._instance, requests, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **chat_options: Any,
    ) -> Stream:
        """Yields a `CompletionOutput` with what is new, a token at a time, to `for` or `async for`.

        A list of messages is answered as `chat` would answer it, and takes the same options.
        """
        if isinstance(prompt, list | tuple):
            options = ChatOptions(**chat_options)
            build_requests = self._request_builder(
                [prompt], sampling_params, tokenization_kwargs, lora_request, chat=options
            )
        elif chat_options:
            name = min(chat_options)
            raise checks.InvalidRequestError(name, f"{name} is for a list of messages, and not for a plain prompt")
        else:
            build_requests = self._request_builder([prompt], sampling_params, tokenization_kwargs, lora_request)
        (request,) = build_requests()
        return Stream(self._instance, request, owner=self)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. With no `sampling_params`, an answer runs to its end.

        Each output has its `reasoning`, `content` and `tool_calls`, and all three as a `message` for the next turn.
        """
        options = ChatOptions(
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        conversations = listed_conversations(messages)
        build_requests = self._request_builder(
            conversations, sampling_params, tokenization_kwargs, lora_request, chat=options
        )
        return complete(self._instance, build_requests(), use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns each prompt's vector in `.outputs.embedding`. One that is too long is refused unless truncated."""
        return pooled_outputs.embed(
            self._instance, prompts, pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request, use_tqdm
        )

    def score(
        self,
        queries: Prompt | Sequence[Prompt],
        documents: Prompt | Sequence[Prompt],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores one query against each document, or each query against its own. An embedding model gives a cosine."""
        options = (pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request, use_tqdm)
        return pooled_outputs.score(self._instance, queries, documents, *options)

    def get_tokenizer(self) -> TransformersTokenizer:
        return self._instance.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` uses with no `sampling_params`: the defaults, changed by generation_config.json."""
        return SamplingParams(**self._instance.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        self._instance.engine.flush_cache(tenant="")
        self._instance.images.flush_cache(tenant="")
        return True

    def weights(self) -> "nnx.State[Any, Any]":
        """A copy of the weights, per layer and unfused, for `forward` and for a trainer to change or donate."""
        self.config.require_one_host("weights()")
        instance = self._instance
        return instance.engine.call(partial(instance.runner.store.state, self._mesh)).result()

    def update_weights(self, weights: Mapping[Any, Any]) -> int:
        """Copies in NNX state, or some tensors by their Hugging Face names, and returns the new weight version.

        It waits for running requests, and later ones wait for it. A wrong name or shape changes nothing.
        """
        self.config.require_one_host("update_weights")
        return lifecycle.update_weights(self._instance, weights)

    @property
    def forward(self) -> "Forward":
        """`forward(weights, tokens, mask=, adapter=, capture=, edit=)` gives `(logits, hidden)`. It is pure JAX."""
        from jax_engine.api.forward import Forward

        return Forward(self._architecture)

    def new_adapter(
        self,
        rank: int = 8,
        alpha: float | None = None,
        target_modules: str | Sequence[str] = "all-linear",
        seed: int = 0,
    ) -> "Adapter":
        """A LoRA adapter that changes nothing until it is trained. `alpha` is `rank` unless it is given."""
        from jax_engine.weights.adapters.new import new_adapter

        return new_adapter(self._architecture, self.config.model, rank, alpha, target_modules, seed)

    def load_adapter(self, path: str | os.PathLike[str]) -> "Adapter":
        """Reads a PEFT folder or Hub name, for `forward`, for training, or for `LoRARequest(adapter=)`."""
        from jax_engine.weights.adapters.peft import load_adapter

        return load_adapter(os.fspath(path), self.config, self._architecture)

    def save_adapter(self, adapter: "Adapter", path: str | os.PathLike[str]) -> None:
        """Writes a PEFT folder. The path is a new or empty folder, or an earlier adapter to replace."""
        exporting.save_adapter(adapter, self._architecture, path)

    def sleep(self, level: int = 1) -> None:
        """Waits for running requests, then frees the KV pool. Level 2 also frees the weights, until an update."""
        lifecycle.sleep(self._instance, lifecycle.sleep_level(self._instance, level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Makes a new KV pool. vLLM's `tags=["weights"]` does nothing, since weights can be updated while asleep."""
        if lifecycle.wakes_pool(tags):
            lifecycle.wake_up(self._instance)

    def is_sleeping(self) -> bool:
        return self._instance.runner.asleep

    def save(self, path: str | os.PathLike[str], format: str = "jax-engine") -> None:
        """Writes the weights, config and tokenizer as a folder that `LLM(path)` opens. Updates wait for it.

        With `format="huggingface"`, transformers opens it too.
        """
        self.config.require_one_host("save")
        exporting.model_format(format).save(self._instance, path)

    def close(self) -> None:
        """Aborts what is running, and frees the weights and the KV pool."""
        self._stop()
        self._live = None

    @property
    def _instance(self) -> ModelInstance:
        if self._live is None:
            raise EngineStoppedError("this LLM is closed")
        self._live.engine.check_process()
        return self._live

    def _request_builder(
        self,
        prompts: Sequence[Any],
        params: Any,
        tokenization_kwargs: object,
        lora_request: object,
        priority: Any = None,
        chat: ChatOptions | None = None,
    ) -> Callable[[], list[PromptRequest]]:
        """Returns a function that tokenises and validates the prompts, on any thread. With `chat`, each is messages.

        The seeds are taken now, so that they follow the order of the calls and not that of the threads.
        """
        instance = self._instance
        instance.validator.require_task(pools=False)
        tokenization = read_tokenization(tokenization_kwargs)
        if params is None:
            params = self.get_default_sampling_params()
            if chat:
                params.max_tokens = instance.sampling_defaults.get("max_tokens")
        read = (
            ChatReader(instance, self._chat_settings, chat, tokenization)
            if chat
            else partial(read_prompt, instance.prompt_encoder, tokenization)
        )
        seeds = instance.spare_seeds()

        def build() -> list[PromptRequest]:
            adapters = instance.adapters.for_prompts(lora_request, len(prompts))
            return make_requests(instance.validator, seeds, prompts, read, params, priority, adapters)

        return build
