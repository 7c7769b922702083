"""Generation as a stage of Ray Data, with the column names of Ray's own vLLM stage."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import Any

from jax_engine.core import checks
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.structure import StructuredOutputsParams
from jax_engine.llm import LLM

__all__ = ["Generate"]

_PROMPT_COLUMNS = {"prompt": "prompt", "tokenized_prompt": "prompt_token_ids"}


def _given(name: str, cell: object, declaration: type) -> dict[str, Any]:
    """Arrow gives a row every key that any row has, with a null where it had none."""
    if not isinstance(cell, Mapping):
        raise ValueError(f"{name} must be a dict, not {checks.shown(cell)}")
    given = {key: checks.plain(value) for key, value in cell.items() if value is not None}
    if unknown := given.keys() - {field.name for field in fields(declaration)}:
        raise ValueError(f"{checks.shown(min(unknown))} in {name} is not supported")
    return given


def _params(cell: object, defaults: SamplingParams) -> SamplingParams:
    given = {} if cell is None else _given("sampling_params", cell, SamplingParams)
    if isinstance(biases := given.get("logit_bias"), Mapping):  # Arrow's keys are strings.
        given["logit_bias"] = {
            int(id) if str(id).isdecimal() else id: bias for id, bias in biases.items() if bias is not None
        }
    if "structured_outputs" in given:
        structure = _given("structured_outputs", given["structured_outputs"], StructuredOutputsParams)
        if isinstance(structure.get("json"), Mapping):
            raise ValueError("structured_outputs.json must be a JSON string, since Arrow merges the keys of all rows")
        given["structured_outputs"] = StructuredOutputsParams(**structure)
    params = replace(defaults, **given)
    if params.n != 1:
        raise ValueError(f"n must be 1, not {checks.shown(params.n)}, since a row has one answer; repeat the row")
    return params


class Generate:
    """For `Dataset.map_batches`. Each worker loads the model once, with the `settings` of `LLM`.

    It reads `prompt` or `tokenized_prompt`, and `sampling_params`, whose keys overrule the argument of that name. It
    adds `generated_text`, `generated_tokens`, `num_generated_tokens` and `__inference_error__`, which says why a row
    failed and is otherwise empty.
    """

    def __init__(
        self, model: str | os.PathLike[str], sampling_params: SamplingParams | None = None, **settings: Any
    ) -> None:
        if settings.get("seed") is not None:
            raise ValueError("seed is not supported, since Ray deals out the rows; give each one in sampling_params")
        self._llm = LLM(model, **settings)
        self._defaults = sampling_params or self._llm.get_default_sampling_params()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not any(name in batch for name in _PROMPT_COLUMNS):
            raise ValueError(f"the rows need a column prompt or tokenized_prompt, and have {checks.shown(list(batch))}")
        read = [name for name in (*_PROMPT_COLUMNS, "sampling_params") if name in batch]
        rows = [dict(zip(read, cells, strict=True)) for cells in zip(*(batch[name] for name in read), strict=True)]
        # With a call for each row, a bad row fails alone. The engine batches the calls.
        with ThreadPoolExecutor(2 * self._llm.config.max_num_seqs) as threads:
            answers = list(threads.map(self._answer, rows))
        return {
            **batch,
            "generated_text": [text for text, _, _ in answers],
            "generated_tokens": [tokens for _, tokens, _ in answers],
            "num_generated_tokens": [len(tokens) for _, tokens, _ in answers],
            "__inference_error__": [error for _, _, error in answers],
        }

    def _answer(self, row: Mapping[str, Any]) -> tuple[str, list[int], str]:
        """The text, the tokens and the error. If the engine itself fails it raises, and Ray fails the task."""
        prompt = {field: row.get(column) for column, field in _PROMPT_COLUMNS.items()}
        try:
            params = _params(row.get("sampling_params"), self._defaults)
            answer = self._llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]
        except ValueError as error:
            return "", [], str(error).removeprefix("prompt 0: ")
        if answer.finish_reason == "error":
            return "", [], str(answer.stop_reason)
        return answer.text, answer.token_ids, ""
