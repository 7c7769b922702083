"""Takes a weight from bytes to a placed array: read, name, quantise, shard and pack."""
