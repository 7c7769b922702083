"""Structured output, which llguidance enforces with a mask of the allowed tokens at each position.

A structure (a JSON schema, a regex, a list of choices or a grammar) goes through three stages:

- `translate.py` rewrites it in Lark, llguidance's grammar notation. A schema goes through `json_grammar.py`, a GBNF
  grammar through `gbnf.py` and `lexemes.py`, a Lark grammar through `lark.py`, and a regex through `patterns.py`.
- `trial.py` runs that translation and a first compilation in another process, since a hostile grammar can crash or hang
  llguidance.
- `matching.py` follows each sequence through the grammar and computes its masks, on the lexers of `lexers.py`.

A schema's `pattern` goes through `pattern_tree.py` and `pattern_terminals.py`, which give it lookaround.

llguidance matches in two layers. Its lexer matches terminals, which are regular expressions; it is fast, but greedy.
Its parser matches rules, which may be recursive; it is exact, but slow.
"""
