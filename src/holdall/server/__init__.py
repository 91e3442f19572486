"""The HTTP service: OpenAI's interface to one model, inside a budget."""
