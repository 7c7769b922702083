"""What the tests of the admin's calls share."""

import grpc
import numpy as np
import pytest

from tests.oracle import cases
from tests.serve.http.web import GENERATE, body_for, error_of

KEY = "the-operator's-own-key"
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"


def logprobs(web, model=None):
    """Of each of `cases.TOKENS` but the first."""
    body = body_for(GENERATE, cases.TOKENS, {"model": model}, max_tokens=1, prompt_logprobs=0)
    positions = web.ask(GENERATE, body)["prompt_logprobs"][1:]
    return np.array([each[str(token)]["logprob"] for token, each in zip(cases.TOKENS[1:], positions, strict=True)])


def upload(admin, data):
    return admin.post("/update_weights", content=data, headers={"content-type": "application/octet-stream"})


def refused(response, status=400):
    """The error's message."""
    assert response.status_code == status, response.text
    return error_of(response)["message"]


def rpc_status(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value.code().name
