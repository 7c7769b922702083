"""Guesses at a sequence's next tokens, which the step then samples as it always would. No guess changes an answer."""
