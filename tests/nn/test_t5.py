"""T5 in float16, ported as docs/porting.md says: its residual stream and what is added to that overflow the type."""

import numpy as np

import xnpy
from xnpy import nn


class T5:
    def __init__(self, weights, config, *, stream=xnpy.float32):
        self.weights, self.config, self.stream = weights, config, stream
        self.half, self.device = weights["shared.weight"].dtype, weights["shared.weight"].device

    def linear(self, name, x):
        return nn.Linear.load(self.weights, name)(x)

    def norm(self, name, x):
        gain = xnpy.astype(self.weights[f"{name}.weight"], x.dtype)
        return xnpy.astype(nn.rms_norm(x, gain, eps=self.config.layer_norm_epsilon), self.half)

    def position_bias(self, side, steps):
        buckets, farthest = self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance
        ahead = np.arange(steps) - np.arange(steps)[:, None]
        if side == "encoder":
            buckets //= 2
        first, distance = (buckets * (ahead > 0), abs(ahead)) if side == "encoder" else (0, np.maximum(-ahead, 0))
        near = buckets // 2
        far = near + (np.log(np.maximum(distance, 1) / near) / np.log(farthest / near) * near).astype(int)
        ids = xnpy.asarray(first + np.where(distance < near, distance, far.clip(max=buckets - 1)), device=self.device)
        table = self.weights[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        return xnpy.permute_dims(nn.embedding(ids, table, dtype=xnpy.float32), (2, 0, 1))

    def attend(self, name, x, context, mask, causal=False):
        def heads(part, of):
            split = xnpy.reshape(self.linear(f"{name}.{part}", of), (*of.shape[:2], -1, self.config.d_kv))
            return xnpy.permute_dims(split, (0, 2, 1, 3))

        mixed = nn.attention(heads("q", x), heads("k", context), heads("v", context), mask, causal=causal, scale=1.0)
        joined = xnpy.reshape(xnpy.permute_dims(mixed, (0, 2, 1, 3)), (*x.shape[:2], -1))
        return self.linear(f"{name}.o", xnpy.astype(joined, self.stream))

    def feed_forward(self, name, x):
        gated = nn.gated_activation(
            self.linear(f"{name}.wi_0", x), self.linear(f"{name}.wi_1", x), activation="gelu_tanh"
        )
        return self.linear(f"{name}.wo", xnpy.astype(gated, self.stream))

    def stack(self, side, ids, padding, encoded=None):
        h = nn.embedding(ids, self.weights["shared.weight"], dtype=self.stream)
        mask = self.position_bias(side, ids.shape[1]) + (padding if side == "encoder" else 0.0)
        for block in range(self.config.num_layers):
            at = f"{side}.block.{block}.layer"
            x = self.norm(f"{at}.0.layer_norm", h)
            h += self.attend(f"{at}.0.SelfAttention", x, x, mask, causal=side == "decoder")
            if side == "decoder":
                h += self.attend(f"{at}.1.EncDecAttention", self.norm(f"{at}.1.layer_norm", h), encoded, padding)
            last = f"{at}.{2 if side == 'decoder' else 1}"
            h += self.feed_forward(f"{last}.DenseReluDense", self.norm(f"{last}.layer_norm", h))
        return self.norm(f"{side}.final_layer_norm", h)

    def __call__(self, ids, is_token, answer):
        """The decoder's last hidden states."""
        padding = np.where(is_token, 0, np.finfo(np.float32).min).astype(np.float32)[:, None, None]
        ids, padding, answer = (xnpy.asarray(each, device=self.device) for each in (ids, padding, answer))
        return self.stack("decoder", answer, padding, self.stack("encoder", ids, padding))


def test_float16_matches_transformers_float32_if_the_stream_is_float32(device, torch, transformers):
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")
    torch.manual_seed(0)
    peer = transformers.T5Model(config).eval()
    random = np.random.default_rng(0)
    ids, answer, is_token = (
        random.integers(50, size=(2, 20)),
        random.integers(50, size=(2, 9)),
        np.arange(20) < [[20], [11]],
    )
    with torch.no_grad():
        peer.encoder.block[1].layer[1].DenseReluDense.wo.weight *= 1e5
        wanted = peer(*map(torch.tensor, (ids, is_token, answer))).last_hidden_state.numpy()
    weights = {
        name: xnpy.asarray(x.numpy(), dtype=xnpy.float16, device=device) for name, x in peer.state_dict().items()
    }
    got = T5(weights, config)(ids, is_token, answer)
    assert got.dtype is xnpy.float16
    assert np.abs(got.numpy() - wanted).max() < 0.01 * np.abs(wanted).max()
    assert not np.isfinite(T5(weights, config, stream=xnpy.float16)(ids, is_token, answer).numpy()).all()
