"""The HTTP transport: OpenAI's routes, and vLLM's others."""
