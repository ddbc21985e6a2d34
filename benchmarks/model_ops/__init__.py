"""The ops that real models call, with their real shapes and strides.

architectures  the models, each at several sizes of its input
recording      runs one in PyTorch without memory or arithmetic, and notes its calls
equivalents    the same calls in xnpy
"""
