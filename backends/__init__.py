"""The built-in backends. Each is imported only when it is asked for."""
