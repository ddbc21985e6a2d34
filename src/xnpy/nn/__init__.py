"""The functions and layers that models are made of, under PyTorch's names. There is no autograd."""

from xnpy.nn.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mish,
    prelu,
    relu,
    sigmoid,
    silu,
    softplus,
)
from xnpy.nn.attending import apply_causality_mask, attention, packed_attention, paged_attention
from xnpy.nn.converting import convert
from xnpy.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from xnpy.nn.fused import add_rms_norm, gated_activation, rope_and_cache
from xnpy.nn.kv_cache import KVCache
from xnpy.nn.layers import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, LayerNorm, Linear, RMSNorm
from xnpy.nn.norms import batch_norm, group_norm, instance_norm, layer_norm, log_softmax, normalize, rms_norm, softmax
from xnpy.nn.padding import pad
from xnpy.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from xnpy.nn.products import Weight, embedding, expert_linear, linear, one_hot
from xnpy.nn.recurrence import RecurrentWeights
from xnpy.nn.recurrent import GRU, LSTM
from xnpy.nn.resampling import interpolate, pixel_shuffle, upsample_nearest
from xnpy.nn.rotary import rope
from xnpy.nn.sampling import sample
from xnpy.nn.static_cache import StaticCache

__all__ = [
    "GRU", "LSTM", "Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d", "Embedding", "KVCache", "LayerNorm",
    "Linear", "RMSNorm", "RecurrentWeights", "StaticCache", "Weight", "adaptive_avg_pool1d", "adaptive_avg_pool2d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "add_rms_norm", "apply_causality_mask", "attention", "avg_pool1d",
    "avg_pool2d", "batch_norm", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "convert", "elu",
    "embedding", "expert_linear", "gated_activation", "gelu", "glu", "group_norm", "hardsigmoid", "hardswish",
    "instance_norm", "interpolate", "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool1d", "max_pool2d",
    "mish", "normalize", "one_hot", "packed_attention", "pad", "paged_attention", "pixel_shuffle", "prelu", "relu",
    "rms_norm", "rope", "rope_and_cache", "sample", "sigmoid", "silu", "softmax", "softplus", "upsample_nearest",
]  # fmt: skip
