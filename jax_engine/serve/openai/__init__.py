"""OpenAI's and vLLM's JSON, translated to and from the service. Nothing here needs a server."""
