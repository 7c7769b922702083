"""Tool calls and reasoning: how models spell them, and how an answer is split into them."""
