"""A seeded random EnCodec decoder, ported layer by layer, as a test of the transposed convolutions."""

import pytest
from support import randomise, relative_error

import xnpy
from xnpy import nn


def tensor(value, device):
    return xnpy.asarray(value.detach().numpy(), device=device)


def convolution(layer, x):
    conv, transposed = layer.conv, "Transpose" in type(layer).__name__
    weight, bias, (stride,), (dilation,) = (
        tensor(conv.weight, x.device),
        tensor(conv.bias, x.device),
        conv.stride,
        conv.dilation,
    )
    padding = (weight.shape[2] - 1) * dilation + 1 - stride
    after = (padding if transposed else 0) if layer.causal else padding // 2
    if transposed:
        x = nn.conv_transpose1d(x, weight, bias, stride=stride)
    else:
        x = nn.conv1d(nn.pad(x, (padding - after, after), mode="reflect"), weight, bias, dilation=dilation)
    if layer.norm_type == "time_group_norm":
        x = nn.group_norm(x, 1, tensor(layer.norm.weight, x.device), tensor(layer.norm.bias, x.device))
    return nn.pad(x, (after - padding, -after)) if transposed else x


def recurrence(lstm, x):
    steps = xnpy.permute_dims(x, (2, 0, 1))
    for weights in lstm.all_weights:
        from_input, from_state, input_bias, state_bias = (tensor(each, x.device) for each in weights)
        state, cell, outputs = xnpy.zeros_like(steps[0]), xnpy.zeros_like(steps[0]), []
        for driven in nn.linear(steps, from_input, input_bias):
            gates = xnpy.reshape(driven + nn.linear(state, from_state, state_bias), (len(state), 4, -1))
            admit, forget, candidate, emit = xnpy.unstack(gates, axis=1)
            cell = nn.sigmoid(forget) * cell + nn.sigmoid(admit) * xnpy.tanh(candidate)
            outputs.append(state := nn.sigmoid(emit) * xnpy.tanh(cell))
        steps = xnpy.stack(outputs)
    return x + xnpy.permute_dims(steps, (1, 2, 0))


def through(layers, x):
    for layer in layers:
        if hasattr(layer, "block"):
            x = through([layer.shortcut], x) + through(layer.block, x)
        elif hasattr(layer, "lstm"):
            x = recurrence(layer.lstm, x)
        else:
            x = convolution(layer, x) if hasattr(layer, "conv") else nn.elu(x)
    return x


@pytest.mark.parametrize(
    "options", [{}, {"use_causal_conv": False, "norm_type": "time_group_norm", "audio_channels": 2}], ids=["24k", "48k"]
)
def test_the_decoder_matches_transformers(device, torch, transformers, options):
    torch.manual_seed(0)
    model = randomise(
        torch, transformers.EncodecModel(transformers.EncodecConfig(num_filters=8, num_residual_layers=2, **options))
    )
    latents = torch.randn(2, model.config.hidden_size, 12)
    wanted = model.decoder(latents)
    assert wanted.shape[2] == 12 * 320 and wanted.std(dim=2).min() > 0.01 * wanted.abs().max()
    assert relative_error(through(model.decoder.layers, tensor(latents, device)), wanted) < 1e-5
