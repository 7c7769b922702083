"""Where weights come from. Each source gives modules in canonical form."""
