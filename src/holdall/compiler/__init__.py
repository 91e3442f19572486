"""Makes a graph into a verified program: lowering, binding sizes, and encoding."""
