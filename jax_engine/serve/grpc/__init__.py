"""The gRPC transport: the two protocols that vLLM's clients speak, on one port."""
