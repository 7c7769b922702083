"""A mixture's routing: choosing each token's experts, sorting by expert, and summing the experts' outputs."""
