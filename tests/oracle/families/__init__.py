"""A file here gives one family's cases, which cases.py finds by itself.

`TINY` maps each case's name to its config. A name that ends in "_stacked" is saved with its experts stacked. `THOROUGH`
lists the cases that tests/model/test_every_feature.py takes through the whole engine, which four devices must divide.
"""
