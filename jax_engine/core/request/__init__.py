"""What a request is, and how it is validated."""
