"""The cache groups, their pools of pages, and the prefix cache over them."""
