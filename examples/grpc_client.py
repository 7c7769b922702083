"""Streams a completion from `jax-engine serve`: `python examples/grpc_client.py ADDRESS PROMPT`."""

import argparse

import grpc
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address")
parser.add_argument("prompt")
arguments = parser.parse_args()
with grpc.insecure_channel(arguments.address) as channel:
    engine = VllmEngineStub(channel)
    # The protocol returns token ids. A client on another machine needs its own copy of the tokenizer.
    folder = engine.GetModelInfo(pb.GetModelInfoRequest()).tokenizer_path
    tokenizer, decoder = Tokenizer.from_file(f"{folder}/tokenizer.json"), DecodeStream(skip_special_tokens=True)
    params = pb.SamplingParams(temperature=0, max_tokens=32)
    for response in engine.Generate(pb.GenerateRequest(text=arguments.prompt, sampling_params=params, stream=True)):
        for token in response.chunk.token_ids:
            print(decoder.step(tokenizer, token) or "", end="", flush=True)
        if response.HasField("complete"):
            print(f"\n[{response.complete.completion_tokens} tokens, {response.complete.finish_reason}]")
