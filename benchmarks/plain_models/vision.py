"""Classifiers of images of 224 by 224 pixels."""

from plain_models.layers import HEAD_DIM, affine, conv2d, layer_norm, linear, merge_heads, mlp, sequence, split_qkv
from plain_models.libraries import Array, Example, Layer, Library

SIDE, CLASSES = 224, 1000
RELU_GAIN = 1.4
"""Makes up for the half of the values that a relu drops."""


def classifier(lib: Library, batch: int, layers: list[Layer], width: int, side: int = SIDE) -> Example:
    features, head = sequence(*layers), linear(lib, width, CLASSES)
    return lambda images: head(lib.mean(features(images), axis=(2, 3))), (lib.normal(batch, 3, side, side),)


def conv_norm(lib: Library, inputs: int, outputs: int, size: int, gain: float = RELU_GAIN, **options: int) -> Layer:
    conv = conv2d(lib, inputs, outputs, size, has_bias=False, **options)
    mean, variance = lib.normal(outputs, std=0.1), lib.normal(outputs, mean=1, std=0.1)
    weight, bias = affine(lib, outputs, gain)
    return lambda x: lib.batch_norm(conv(x), mean, variance, weight, bias)


class Bottleneck:
    def __init__(self, lib: Library, inputs: int, width: int, stride: int, groups: int) -> None:
        self.lib, inner = lib, width if groups == 1 else 2 * width
        self.reduce = conv_norm(lib, inputs, inner, 1)
        self.spatial = conv_norm(lib, inner, inner, 3, stride=stride, groups=groups)
        self.expand = conv_norm(lib, inner, 4 * width, 1, gain=0.3)
        self.shortcut = conv_norm(lib, inputs, 4 * width, 1, stride=stride) if inputs != 4 * width else None

    def __call__(self, x: Array) -> Array:
        relu = self.lib.relu
        h = self.expand(relu(self.spatial(relu(self.reduce(x)))))
        return relu(h + (x if self.shortcut is None else self.shortcut(x)))


def resnet50(lib: Library, batch: int, side: int = SIDE, groups: int = 1) -> Example:
    """With 32 groups it is ResNeXt-50."""
    stem, channels = conv_norm(lib, 3, 64, 7, stride=2), 64
    layers: list[Layer] = [lambda x: lib.max_pool2d(lib.relu(stem(x)), 3, stride=2, padding=1)]
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for i in range(blocks):
            layers.append(Bottleneck(lib, channels, width, 1 if i else stride, groups))
            channels = 4 * width
    return classifier(lib, batch, layers, channels, side)


def conv_norm_relu6(lib: Library, inputs: int, outputs: int, size: int, **options: int) -> Layer:
    normed = conv_norm(lib, inputs, outputs, size, 1.2, **options)
    return lambda x: lib.clip(normed(x), 0, 6)


def inverted_residual(lib: Library, inputs: int, outputs: int, expansion: int, stride: int) -> Layer:
    width, has_shortcut = inputs * expansion, inputs == outputs
    block = sequence(
        *([conv_norm_relu6(lib, inputs, width, 1)] if expansion > 1 else []),
        conv_norm_relu6(lib, width, width, 3, stride=stride, groups=width),
        conv_norm(lib, width, outputs, 1, gain=0.5 if has_shortcut else RELU_GAIN),
    )
    return (lambda x: x + block(x)) if has_shortcut else block


def mobilenet_v2(lib: Library, batch: int) -> Example:
    layers, channels = [conv_norm_relu6(lib, 3, 32, 3, stride=2), inverted_residual(lib, 32, 16, 1, 1)], 16
    for width, blocks, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for i in range(blocks):
            layers.append(inverted_residual(lib, channels, width, 6, 1 if i else stride))
            channels = width
    return classifier(lib, batch, [*layers, conv_norm_relu6(lib, channels, 1280, 1)], 1280)


def on_channels(lib: Library, layer: Layer) -> Layer:
    """A layer for the last axis, on the channels of an image."""
    return lambda x: lib.permute_dims(layer(lib.permute_dims(x, (0, 2, 3, 1))), (0, 3, 1, 2))


def convnext_block(lib: Library, width: int) -> Layer:
    spatial = conv2d(lib, width, width, 7, groups=width)
    norm, mix, scale = layer_norm(lib, width), mlp(lib, width, lib.gelu), lib.normal(width, mean=0.7, std=0.1)
    pointwise = on_channels(lib, lambda x: scale * mix(norm(x)))
    return lambda x: x + pointwise(spatial(x))


def convnext_tiny(lib: Library, batch: int) -> Example:
    layers = [conv2d(lib, 3, 96, 4, stride=4), on_channels(lib, layer_norm(lib, 96))]
    for width, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [on_channels(lib, layer_norm(lib, width // 2)), conv2d(lib, width // 2, width, 2, stride=2)]
        layers += [convnext_block(lib, width) for _ in range(blocks)]
    return classifier(lib, batch, layers, 768)


class VitLayer:
    def __init__(self, lib: Library, width: int) -> None:
        self.lib = lib
        self.attention_norm, self.mlp_norm = layer_norm(lib, width), layer_norm(lib, width)
        self.qkv, self.out = linear(lib, width, 3 * width), linear(lib, width, width, gain=0.5)
        self.mlp = mlp(lib, width, lib.gelu)

    def __call__(self, x: Array) -> Array:
        q, k, v = split_qkv(self.lib, self.qkv(self.attention_norm(x)))
        weights = self.lib.softmax(q @ k.mT * HEAD_DIM**-0.5, axis=-1)
        x = x + self.out(merge_heads(self.lib, weights @ v))
        return x + self.mlp(self.mlp_norm(x))


def vit(lib: Library, batch: int, width: int) -> Example:
    """A vision transformer on patches of 16 pixels, with hand-written attention."""
    count = (SIDE // 16) ** 2
    patches, class_token = conv2d(lib, 3, width, 16, stride=16), lib.normal(batch, 1, width)
    positions, norm, head = lib.normal(count + 1, width), layer_norm(lib, width), linear(lib, width, CLASSES)
    layers = sequence(*(VitLayer(lib, width) for _ in range(12)))

    def forward(images: Array) -> Array:
        tokens = lib.reshape(patches(images), (batch, width, count)).mT
        return head(norm(layers(lib.concat([class_token, tokens], axis=1) + positions))[:, 0])

    return forward, (lib.normal(batch, 3, SIDE, SIDE),)
