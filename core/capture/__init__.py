"""Capture below the tensors: writing a function's ops down, and running them later on buffers of their own."""
