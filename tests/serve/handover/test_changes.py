"""Pages pass between workers only if both would compute them with the same adapter and the same weights."""

from safetensors.numpy import save

from tests import tiny
from tests.serve.admin.support import KEY, upload
from tests.serve.handover.pair import LONG, fallbacks, held, hold, resume
from tests.serve.http.web import Web

TUNED = {"model": "tuned"}
KEYS = "model.layers.0.self_attn.k_proj.weight"


def test_pages_of_another_adapter_or_other_weights_are_not_taken(worker, tunable):
    prefill = worker(like=tunable, admin_key=KEY)
    decode = worker(prefill, like=tunable)
    prompts = [LONG[start : start + 40] for start in range(4)]
    weight = tiny.llama_tensors()[KEYS]

    def pulled(prompt, for_prefill=None, for_decode=None):
        ids, cached = resume(decode, hold(prefill, prompt=prompt, top=for_prefill), prompt, top=for_decode)
        with Web(decode.url) as web:
            assert ids == web.ids(prompt=prompt, top=for_decode, skip_reading_prefix_cache=True)
        return cached

    assert pulled(prompts[0], TUNED, TUNED) == 32
    assert pulled(prompts[1], TUNED, None) == 0
    with Web(prefill.url, KEY) as admin:
        hold(prefill, prompt=prompts[2])
        try:
            upload(admin, save({KEYS: -weight})).raise_for_status()
            assert held(prefill) == 0
            assert pulled(prompts[2]) == 0
        finally:
            upload(admin, save({KEYS: weight})).raise_for_status()
    assert pulled(prompts[3]) == 32
    assert fallbacks(decode) == {"mismatch": 2}
