"""One-shot recognition of drawings."""
