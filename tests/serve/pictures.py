"""Requests with the images of tests/vision.py, and the counters that show what became of them."""

import base64
import io

from PIL import Image

from tests import vision
from tests.serve.http.web import CHAT, Web

GREEDY = {"temperature": 0, "max_tokens": vision.NEW_TOKENS, "ignore_eos": True}


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def chat_part(pixels):
    return url_part(data_url(png(pixels)))


def chat_body(key="two", part=chat_part, **fields):
    return {"messages": vision.chat(key, part), **GREEDY, "logprobs": True, "return_token_ids": True, **fields}


def asking_about(*parts, **fields):
    return chat_body(**fields) | {"messages": [{"role": "user", "content": list(parts)}]}


def answer(server, body, key=None):
    """The tokens, and their logprobs to the last bit."""
    with Web(server.url, key) as web:
        (choice,) = web.ask(CHAT, body)["choices"]
    return choice["token_ids"], [position["logprob"] for position in choice["logprobs"]["content"]]


def counter(server, name, key=None):
    with Web(server.url, key) as web:
        return sum(sample.value for sample in web.metrics() if sample.name == f"vllm:{name}")


def image_tokens(model, key):
    return vision.golden(model)["prompts"][key]["tokens"].count(vision.IMAGE_TOKEN)
