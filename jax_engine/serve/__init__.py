"""The server: one asynchronous service, and the transports that translate for it."""
