"""Speculative decoding. A draft is accepted only if the model samples the same token, so no draft changes an answer."""
