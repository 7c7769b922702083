"""Tool calls and reasoning: how models write them, how an answer is split into them, and the grammar that governs them.

- `formats.py` tells a model's `ModelFormat` from its chat template, or from the name of one of vLLM's parsers.
- Most models write their reasoning and calls inline, as `inline.py` reads them, each in a `ToolSyntax` from
  `syntaxes/`. `harmony.py` and `response_template.py` are the other formats.
- `answer_format.py` combines the format with one request's tools, and gives the answer's grammar and parser.

A parser forgives the slips that models make, and does not validate arguments. So under a grammar, the parser must find
calls exactly where the grammar constrains them, and read each value as the type that the grammar meant. It then takes
no slip that the grammar cannot see; `Offer.is_constrained` marks the places.
"""
