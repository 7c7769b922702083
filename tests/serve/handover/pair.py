"""A router's two requests, as vllm-router, smg and vLLM's toy proxy make them, and what they leave behind."""

from tests.serve.http.web import GENERATE, Web, body_for
from tests.serve.rig import wait_until

SECRET = "the workers' own secret"
PAGE = 16
LONG = [(7 * at) % 251 for at in range(300)]  # two chunks
PULLED = len(LONG) // PAGE * PAGE
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
FOR_PREFILL |= dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))


def ask(worker, path, body, key=None):
    with Web(worker.url, key) as web:
        return web.ask(path, body)


def hold(prefill, path=GENERATE, prompt=LONG, key=None, top=None, **params):
    body = body_for(path, prompt, {"kv_transfer_params": FOR_PREFILL, **(top or {})}, **params | {"max_tokens": 1})
    return ask(prefill, path, body, key)["kv_transfer_params"]


def resume(decode, transfer, prompt=LONG, key=None, top=None, **params):
    """The answer's tokens, and how many of the prompt's the decode worker did not compute."""
    reply = ask(
        decode, GENERATE, body_for(GENERATE, prompt, {"kv_transfer_params": transfer, **(top or {})}, **params), key
    )
    return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def metrics(worker, name, key=None):
    with Web(worker.url, key) as web:
        return [sample for sample in web.metrics() if sample.name == f"vllm:kv_transfer_{name}"]


def fallbacks(worker, key=None):
    return {each.labels["reason"]: each.value for each in metrics(worker, "fallbacks_total", key) if each.value}


def held(worker, key=None):
    return metrics(worker, "held_pages", key)[0].value


def is_free(worker):
    pools = [group.pool for group in worker.loop.cache.groups]
    handover = worker.server.service.handover
    traces = handover.holds.pages, handover.store.reservations._expected, *(pool._claims for pool in pools)
    return all(len(pool._free) == pool.size for pool in pools) and not any(traces)


def wait_until_free(*workers):
    """The pages must be free, not just idle in the cache, since unsalted requests share nothing."""
    for worker in workers:
        worker.wait_until_empty()
    wait_until(lambda: all(map(is_free, workers)))
