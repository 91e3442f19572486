"""Tables of texts that go together, for embedding models and rerankers."""
