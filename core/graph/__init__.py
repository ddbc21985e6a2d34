"""A function's ops as a graph: tracing it, the passes that rewrite it, its memory, and running it."""
