"""One module for each protocol. Each parses its body into a neutral request, and spells the answer's events."""
