"""Asks a model that pools for the values that tests/oracle/embedding_cases.py has golden ones of."""

import numpy as np

from jax_engine import PoolingParams
from tests.oracle import embedding_cases as cases


def embed(llm, texts, **params):
    results = llm.embed(texts, pooling_params=PoolingParams(**params), use_tqdm=False)
    return np.array([result.outputs.embedding for result in results])


def score(llm, queries, documents, **params):
    results = llm.score(queries, documents, pooling_params=PoolingParams(**params), use_tqdm=False)
    return np.array([result.outputs.score for result in results])


def case_values(llm, name, part=slice(None)):
    """Long texts are cut, as sentence-transformers cuts them."""
    if name in cases.CROSS_ENCODERS or name.startswith("cross-encoder/"):
        return score(llm, *zip(*cases.PAIRS[part], strict=True), truncate_prompt_tokens=-1)
    prompt_name = cases.TINY[name].prompt_name if name in cases.TINY else None
    return embed(llm, cases.texts(name)[part], truncate_prompt_tokens=-1, prompt_name=prompt_name)


def golden(name):
    return np.array(cases.golden(name)["values"])


def assert_golden(llm, name, tolerance=1e-4):
    np.testing.assert_allclose(case_values(llm, name), golden(name), atol=tolerance, rtol=0)
