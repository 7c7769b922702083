"""A loaded model with its engine running: the host half joined to the device half. `LLM` and the server stand on it."""

import hashlib
import itertools
import logging
import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.core.engine import Engine
from jax_engine.core.loop import Loop
from jax_engine.core.request import CacheScope, Door
from jax_engine.model.folder import ModelFolder
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.tokenizer import Tokenizer

_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def show_log() -> None:
    """Prints the engine's log for as long as the program has set up no logging of its own."""
    logger = logging.getLogger("jax_engine")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.addFilter(lambda _: not logging.root.handlers)
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


def _eos_token_ids(described: Mapping[str, Any], file: str, vocab_size: int) -> tuple[int, ...]:
    ids = described.get("eos_token_id")
    listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
    return checks.token_ids(f"eos_token_id of {file}", listed, vocab_size, vocab_size)


class Instance:
    def __init__(self, config: EngineConfig, cache_scope: CacheScope = "key", warm_up: bool = False) -> None:
        show_log()
        folder = ModelFolder.open(config.model, config.revision)
        described = {"config.json": folder.read_json("config.json")}
        described["generation_config.json"] = generation = folder.read_json("generation_config.json", required=False)
        text_folder = (
            ModelFolder.open(config.tokenizer) if config.tokenizer and config.tokenizer != config.model else folder
        )
        text_settings = text_folder.read_json("special_tokens_map.json", required=False)
        text_settings |= text_folder.read_json("tokenizer_config.json", required=False)
        self.tokenizer = Tokenizer(config.tokenizer or config.model, text_folder.path, text_settings)
        self.tokenizer_path = text_folder.path

        from jax_engine.runner.start import start_runner  # JAX takes a second to import; mistakes are told before.

        self.runner, self.limits, self.config = start_runner(config, folder, self.tokenizer.get_vocab().values())
        vocab_size = self.limits.vocab_size
        eos = {id for file, values in described.items() for id in _eos_token_ids(values, file, vocab_size)}
        eos |= {id for id in [self.tokenizer.eos_token_id] if id is not None and id < vocab_size}
        scope = cache_scope if config.enable_prefix_caching else "off"
        self.door = Door(self.limits, frozenset(eos), scope, partial(StreamDetokenizer, self.tokenizer))
        defaulted = _DEFAULTED if config.generation_config == "auto" else ()
        self.sampling_defaults = {name: generation[name] for name in defaulted if generation.get(name) is not None}
        self._calls = itertools.count()
        if warm_up:
            self.runner.warm_up()
        self.engine = Engine(
            Loop(self.limits, lambda plan: self.runner.launch(plan), bool(self.config.async_scheduling))
        )

    def close(self) -> None:
        """Frees the runner's memory even if this instance is still held, as by a notebook's last traceback."""
        self.engine.close()
        vars(self).pop("runner", None)

    def spare_seeds(self) -> Iterator[int]:
        """Seeds for one call's prompts: random, or a function of (the engine's seed, the call, the prompt's index)."""
        source = secrets.token_hex(16) if self.config.seed is None else f"{self.config.seed} {next(self._calls)}"
        digests = (hashlib.sha256(f"{source} {index}".encode()).digest() for index in itertools.count())
        return (int.from_bytes(digest[:8], "little", signed=True) for digest in digests)
