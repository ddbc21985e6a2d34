"""The functions and layers that models are made of, under PyTorch's names. There is no autograd."""

from xnpy.nn.activations import elu, gelu, leaky_relu, relu, sigmoid, silu
from xnpy.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from xnpy.nn.fused import add_rms_norm, gated_activation, rope_and_cache
from xnpy.nn.kv_cache import KVCache
from xnpy.nn.layers import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, LayerNorm, Linear, RMSNorm
from xnpy.nn.norms import batch_norm, group_norm, layer_norm, log_softmax, rms_norm, softmax
from xnpy.nn.padding import pad
from xnpy.nn.products import Weight, embedding, linear
from xnpy.nn.resampling import avg_pool2d, max_pool2d, upsample_nearest
from xnpy.nn.transformer import apply_causality_mask, attention, rope

__all__ = [
    "Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d", "Embedding", "KVCache", "LayerNorm", "Linear", "RMSNorm",
    "Weight", "add_rms_norm", "apply_causality_mask", "attention", "avg_pool2d", "batch_norm", "conv1d", "conv2d",
    "conv_transpose1d", "conv_transpose2d", "elu", "embedding", "gated_activation", "gelu", "group_norm", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "max_pool2d", "pad", "relu", "rms_norm", "rope", "rope_and_cache", "sigmoid",
    "silu", "softmax", "upsample_nearest",
]  # fmt: skip
