"""The syntaxes in which models write tool calls among their content. Each is read, written and constrained here."""
