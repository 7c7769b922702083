"""The command line. Each subcommand has a file, whose docstring is its help text."""
