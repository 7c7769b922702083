"""A loaded model with its tokenizer, runners and engine. Both `LLM` and the server are built on one."""

import atexit
import hashlib
import itertools
import json
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from jax_engine.api.adapters import AdapterRegistry
from jax_engine.api.images import read_image_support
from jax_engine.api.pooler import Pooler, read_pooler
from jax_engine.core import checks
from jax_engine.core.cache.pages import PagePool
from jax_engine.core.config import EngineConfig, log_level
from jax_engine.core.engine import Engine
from jax_engine.core.forking import claim_process
from jax_engine.core.loop import EngineLoop
from jax_engine.core.request.generation_config import GenerationSettings, sampling_overrides
from jax_engine.core.request.validator import CacheScope, RequestValidator
from jax_engine.core.speculation.draft_model import ModelDrafter
from jax_engine.core.speculation.drafter import Drafter
from jax_engine.core.speculation.ngram import NgramDrafter
from jax_engine.core.speculative_config import DRAFT_MODEL_KEYS, SpeculativeConfig
from jax_engine.runner.cluster.joining import check_alike, join
from jax_engine.text.constraints import TextCompiler
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.prompt import PromptEncoder
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.transformers_tokenizer import TransformersTokenizer
from jax_engine.weights.folder import MODEL_FILES, PROCESSOR_FILES, TOKENIZER_FILES, ModelFolder

if TYPE_CHECKING:
    from jax_engine.runner.runner import Runner


def show_log(level: str | None = None) -> None:
    """Prints the engine's log for as long as the program has set up no logging of its own."""
    logger = logging.getLogger("jax_engine")
    if not level and (from_environment := os.environ.get("VLLM_LOGGING_LEVEL")):
        level = log_level("VLLM_LOGGING_LEVEL", from_environment)
    if level:
        logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.addFilter(lambda _: not logging.root.handlers)
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


def _draft_source(
    config: EngineConfig, speculation: SpeculativeConfig, tokenizer: Tokenizer
) -> tuple[EngineConfig, ModelFolder]:
    """The draft model's settings and folder. It is small, so it is not sharded, and its rounding changes no answer."""
    overrides = {name: getattr(speculation, name) for name in DRAFT_MODEL_KEYS}
    # The target's overrides do not describe the draft, and the two may run in different dtypes.
    overrides |= {"hf_overrides": None, "kv_cache_dtype": config.cache_quantization}
    draft = replace(config, **overrides, tensor_parallel_size=1, max_logprobs=0, batch_invariant=False)
    folder = ModelFolder.of_model(draft)
    if (folder.path / "tokenizer.json").exists():
        draft_vocab = Tokenizer(draft.model, folder.path).get_vocab()
        if differing := sorted(tokenizer.get_vocab().items() ^ draft_vocab.items()):
            raise ValueError(
                f"the draft model {draft.model} has another tokenizer than {tokenizer.name_or_path}: "
                f"they differ on {len(dict(differing))} tokens, such as {checks.shown(differing[0][0])}"
            )
    return draft, folder


def _with_runner(config: EngineConfig, pooler: Pooler | None) -> EngineConfig:
    """The settings once it is known whether the model pools."""
    if pooler is None:
        return replace(config, runner="generate")
    config.require_one_host("pooling")
    if config.speculative_config is not None:
        raise ValueError("speculative_config is for a model that generates, and this one gives embeddings or scores")
    return replace(config, runner="pooling", max_model_len=config.max_model_len or pooler.max_length)


@contextmanager
def on_first_host(config: EngineConfig) -> Iterator[None]:
    """Runs the block only on the first host, while the others follow its steps.

    It is for a command that opens ports or files before it makes its `ModelInstance`.
    """
    if not config.spans_hosts:
        yield
        return
    show_log(config.log_level)
    hosts = join(config)
    if hosts.rank:
        ModelInstance(config)
    with hosts:
        yield
    hosts.stop()


class ModelInstance:
    """Loads a model, and starts the engine's thread on it."""

    def __init__(
        self,
        config: EngineConfig,
        cache_scope: CacheScope = "key",
        warm_up: bool = False,
        mesh: Any = None,
        weights: object = None,
    ) -> None:
        """On several hosts, this returns only on the first. The others stay here to run its steps, and then exit."""
        claim_process()
        show_log(config.log_level)
        if mesh is not None or weights is not None:
            config.require_one_host("giving a mesh or weights")
        self._hosts = hosts = join(config) if config.spans_hosts else None
        if not hosts:
            self._start(config, cache_scope, warm_up, mesh, weights)
            return
        hosts.claim()
        with hosts:
            self._start(config, cache_scope, warm_up)
        hosts.failed.add_done_callback(lambda failed: self.engine.fail(failed.result()))
        atexit.register(self.close)  # It must run before JAX's exit handler, which waits for the other hosts.

    def _start(
        self, config: EngineConfig, cache_scope: CacheScope, warm_up: bool, mesh: Any = None, weights: object = None
    ) -> None:
        hosts = self._hosts
        folder = ModelFolder.of_model(config)
        generation = GenerationSettings.read(folder.path, folder.merged_config)
        overridden_defaults = sampling_overrides(config.override_generation_config or {})
        tokenizer_folder = folder.tokenizer_folder(config)
        self.tokenizer = TransformersTokenizer(config.tokenizer or config.model, tokenizer_folder.path)
        self.tokenizer_folder = tokenizer_folder  # A GGUF file's is temporary, and lasts while it is held.
        # `save` and GetTokenizer need these later, when the folders may be gone or overwritten.
        self.files = tokenizer_folder.read_files(TOKENIZER_FILES) | folder.read_files(MODEL_FILES)
        if config.hf_overrides:  # A checkpoint must open as the model that was saved.
            self.files["config.json"] = json.dumps(folder.config, indent=2).encode()
        self.pooler = read_pooler(config, folder, self.tokenizer)
        config = _with_runner(config, self.pooler)
        self.files |= self.pooler.files if self.pooler else {}
        self.adapters = AdapterRegistry(config)
        images = read_image_support(config, folder, self.tokenizer)

        speculation = config.speculative_config and SpeculativeConfig(**config.speculative_config)
        sources = [(config, folder)]
        if speculation and speculation.model and not (hosts and hosts.rank):
            sources.append(_draft_source(config, speculation, self.tokenizer))
        if hosts:
            check_alike(hosts, config, folder, tokenizer_folder)

        # JAX takes a second to import, so the checks above report their errors first.
        from jax_engine.runner.start import start_runners

        token_ids = self.tokenizer.get_vocab().values()
        start_adapters = self.adapters.start if config.has_adapters else None
        self.runners, self.config = start_runners(
            sources, token_ids, mesh, weights, hosts, start_adapters, images.crop_format
        )
        if hosts:
            hosts.gather(None)  # The first host is not ready until all have loaded.
            if hosts.rank:
                from jax_engine.runner.cluster.mirror import follow

                follow(hosts, self.runner)
        self.limits = self.runner.programs.limits
        eos = generation.eos_token_ids(self.tokenizer.eos_token_id, self.limits.vocab_size)
        scope = cache_scope if config.enable_prefix_caching else "off"
        self.images = images.reader(config, self.limits, scope)
        self.files |= folder.read_files(PROCESSOR_FILES) if self.images.processor else {}
        compiler = TextCompiler(self.tokenizer, self.limits, eos)
        detokenizer = partial(StreamDetokenizer, self.tokenizer)
        longest_answer = overridden_defaults.get("max_tokens") or self.limits.max_model_len
        self.validator = RequestValidator(self.limits, eos, scope, detokenizer, compiler, longest_answer)
        defaults = generation.sampling_defaults(self.limits) if config.generation_config == "auto" else {}
        defaults |= overridden_defaults
        self.sampling_defaults = {name: value for name, value in defaults.items() if value is not None}
        self.weight_version = 0  # It changes only on the engine's thread, while no request is running.
        self._calls = itertools.count()
        if warm_up:
            self.warm_up()
        drafter = partial(self._drafter, speculation) if speculation else None
        overlap = config.async_scheduling
        fit = self.runner.programs.buckets.fitting
        loop = EngineLoop(
            self.limits,
            lambda plan: self.runner.launch(plan),
            overlap,
            drafter,
            fit,
            self._write_adapter,
            lambda crop: self.runner.encode(crop),
        )
        self.engine = Engine(loop)

    @property
    def runner(self) -> "Runner":
        return self.runners[0]

    @property
    def prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.limits.max_model_len, images=self.images)

    def warm_up(self, step_sizes: Sequence[int] = ()) -> None:
        for runner in self.runners:
            runner.warm_up(step_sizes)

    def close(self) -> None:
        """Frees the runners' memory even if this instance is still held, as by a notebook's last traceback."""
        if self.engine.is_forked:  # The devices and the other hosts are the parent's.
            return
        self.engine.close()
        if self._hosts and self.engine.failure:
            self._hosts.fail(self.engine.failure)
        elif self._hosts:
            self._hosts.stop()
        self.runners = []

    def _write_adapter(self, adapter: Any, slot: int) -> Iterator[object]:
        assert self.runner.adapters
        return self.runner.adapters.write(adapter, slot)

    def _drafter(self, speculation: SpeculativeConfig, pool: PagePool) -> Drafter:
        max_draft_tokens = speculation.num_speculative_tokens
        if speculation.method == "ngram":
            return NgramDrafter(max_draft_tokens, speculation.ngram_sizes)
        return ModelDrafter(
            max_draft_tokens, self.runners[1].programs.limits, lambda plan: self.runners[1].launch(plan), pool
        )

    def spare_seeds(self) -> Iterator[int]:
        """Seeds for one call's prompts: random, or a function of (the engine's seed, the call, the prompt's index)."""
        source = secrets.token_hex(16) if self.config.seed is None else f"{self.config.seed} {next(self._calls)}"
        digests = (hashlib.sha256(f"{source} {index}".encode()).digest() for index in itertools.count())
        return (int.from_bytes(digest[:8], "little", signed=True) for digest in digests)
