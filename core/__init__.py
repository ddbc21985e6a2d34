"""The protocol and everything that holds for every backend: dtypes, layouts, argument rules and defaults."""
