"""The pages of the KV pool, and the prefix cache over them."""
