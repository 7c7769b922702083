"""Streams a completion from `jax-engine serve`: `python examples/grpc_client.py ADDRESS PROMPT`.

It borrows the server's private stubs. For a client of your own, generate them from proto/ with grpcio-tools.
"""

import argparse
import os

import grpc

from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.generated.vllm_inference_pb2_grpc import InferenceStub

parser = argparse.ArgumentParser(description=__doc__, epilog="It sends the key in VLLM_API_KEY, if there is one.")
parser.add_argument("address")
parser.add_argument("prompt")
arguments = parser.parse_args()
metadata = [("authorization", f"Bearer {key}")] if (key := os.environ.get("VLLM_API_KEY")) else []
request = pb.GenerateRequest(text=arguments.prompt, stopping=pb.StoppingCriteria(max_new_tokens=32))
with grpc.insecure_channel(arguments.address) as channel:
    for response in InferenceStub(channel).GenerateStream(request, metadata=metadata):
        print(response.outputs.text, end="", flush=True)
        if (end := response.outputs.finish_info).finish_reason:
            print(f"\n[{end.num_output_tokens} tokens, {end.FinishReason.Name(end.finish_reason).lower()}]")
