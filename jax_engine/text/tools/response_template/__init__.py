"""A checkpoint's own description of its answers: the `response_template` of `tokenizer_config.json`.

It lists fields, each with patterns for its opener and closer, a parser for its contents, and a transform of the result.
The patterns are written for the `regex` library, which can also tell that a text's end may be the start of a match.
"""
