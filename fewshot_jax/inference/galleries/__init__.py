"""Galleries: their examples and file, and the rule that answers from them."""
