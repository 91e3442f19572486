"""Makes a verified program from an optimized graph: lowering, binding to sizes, and encoding."""
