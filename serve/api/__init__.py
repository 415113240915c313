"""The OpenAI-compatible HTTP API. Nothing outside this package knows HTTP."""
