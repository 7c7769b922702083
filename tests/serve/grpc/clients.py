"""Requests of vllm.Inference, and callers that have a key."""

from jax_engine.serve.generated import vllm_engine_pb2 as engine_pb
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.generated.vllm_inference_pb2_grpc import ControlStub, InferenceStub
from tests.serve.rig import PATIENCE, PROMPT, SEEDED, request


def inference_request(prompt=PROMPT, **fields):
    """With no fields, it is the same request as `rig.request()`."""
    prompt_fields = {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    parts = {
        "sampling": {"seed": SEEDED["seed"]},
        "stopping": {"max_new_tokens": SEEDED["max_tokens"], "ignore_eos": True},
        "response": {"output_token_ids": True},
    }
    merged = {name: part | fields.get(name, {}) for name, part in parts.items()}
    return pb.GenerateRequest(**prompt_fields | {"temperature": 1} | fields | merged)


def tokens(responses):
    return [token for response in responses for token in response.outputs.token_ids]


class Caller:
    """A client of vllm.Inference and vllm.Control, with an optional key."""

    def __init__(self, rig, key=None):
        self.rig = rig
        self.inference = InferenceStub(rig.channel)
        self.control = ControlStub(rig.channel)
        self.options = {"timeout": PATIENCE, "metadata": [("authorization", f"Bearer {key}")] if key else []}

    def generate(self, prompt=PROMPT, **fields):
        return self.inference.Generate(inference_request(prompt, **fields), **self.options)

    def stream(self, prompt=PROMPT, **fields):
        return self.inference.GenerateStream(inference_request(prompt, **fields), **self.options)

    def start(self, id=""):
        return self.stream(request_id=id)

    def ending(self, stream):
        """Whether it was aborted, and its cached tokens."""
        info = list(stream)[-1].outputs.finish_info
        return info.finish_reason == info.ABORTED, info.num_cached_tokens

    def abort(self, *ids):
        self.ask("Abort", request_ids=ids)

    def ask(self, rpc, **fields):
        """Calls the RPC of vllm.Control that has this name."""
        return getattr(self.control, rpc)(getattr(pb, f"{rpc}Request")(**fields), **self.options)


class EngineCaller(Caller):
    """A `Caller` that starts and aborts requests through vllm.grpc.engine instead."""

    def start(self, id=""):
        return self.rig.stub.Generate(request(id=id), **self.options)

    def ending(self, stream):
        complete = list(stream)[-1].complete
        return complete.finish_reason == "abort", complete.cached_tokens

    def abort(self, *ids):
        self.rig.stub.Abort(engine_pb.AbortRequest(request_ids=ids), **self.options)
