"""HTTP clients for tests. They ignore proxies, and read JSON strictly."""

import json
import socket
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.rig import PATIENCE, PROMPT, SEEDED

GENERATE = "/inference/v1/generate"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hello"}]


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    value = json.loads(text, parse_constant=refuse)
    json.dumps(value, ensure_ascii=False).encode()  # Raises on half a surrogate pair.
    return value


def body_for(path, prompt=PROMPT, top=None, **params):
    """The request that `solo(llm, prompt, **params)` answers. `top` holds the fields that are not about sampling."""
    if path == GENERATE:
        return {"token_ids": prompt, "sampling_params": SEEDED | params, **(top or {})}
    prompt_fields = {"messages": MESSAGES} if path == CHAT else {"prompt": prompt}
    return prompt_fields | SEEDED | {"return_token_ids": True} | params | (top or {})


def chunks_of(lines):
    *events, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    return list(map(strict, events))


def streamed_ids(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return [token for choice in choices for token in choice["token_ids"]]


def saying(tokens):
    """An `after_step` that makes every answer these tokens. It goes by position, since a row may be computed twice."""

    def after_step(plan, result):
        answered = plan.rows.options["position"] - plan.rows.options["prompt_length"]
        said = np.take(tokens, answered, mode="clip")
        return replace(result, tokens=np.where(plan.rows.options["is_given"], result.tokens, said))

    return after_step


def error_of(response):
    error = strict(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == response.status_code
    return error


class Web(httpx.Client):
    def __init__(self, url, key=None, verify=False):
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        super().__init__(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, verify=verify)

    def send_json(self, path, body, **options):
        """Unlike httpx's own encoder, it lets NaN and lone surrogates through."""
        return self.post(path, content=json.dumps(body), **options)

    def ask(self, path, body):
        response = self.send_json(path, body)
        assert response.status_code == 200, response.text
        return chunks_of(response.text.split("\n")) if body.get("stream") else strict(response.text)

    def ids(self, path=GENERATE, *arguments, **params):
        return self.ask(path, body_for(path, *arguments, **params))["choices"][0]["token_ids"]

    def start(self, path, body):
        """Returns once the stream has its status, so the engine has the request."""
        response = self.send(self.build_request("POST", path, json=body | {"stream": True}), stream=True)
        assert response.status_code == 200, response.read()
        return response

    def finish(self, response):
        return chunks_of(response.iter_lines())

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").raise_for_status().text)
        return [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]

    @contextmanager
    def raw(self, path, body=b"", length=None):
        """Sends a request on a bare socket, so that the test can read as little of the reply as it likes."""
        lines = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {length or len(body)}"]
        lines += [f"{name}: {self.headers[name]}" for name in ("content-type", "authorization") if name in self.headers]
        with socket.create_connection((self.base_url.host, self.base_url.port), PATIENCE) as connection:
            connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
            yield connection


def openai_client(url, key="none"):
    transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=transport, max_retries=0, timeout=PATIENCE)
