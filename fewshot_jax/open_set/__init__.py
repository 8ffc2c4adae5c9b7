"""Open-set recognition on embeddings: class scores, confidence, and whether a query is known."""
