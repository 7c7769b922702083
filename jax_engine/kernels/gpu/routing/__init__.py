"""Which experts each token takes, the tokens of each expert, and the sum of their outputs."""
