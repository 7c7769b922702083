"""Tool calls and reasoning: how models write them, and how an answer is split into them."""
