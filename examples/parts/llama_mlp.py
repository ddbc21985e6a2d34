"""The second half of a layer: one gated MLP, or a mixture of them."""

import xnpy
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.projections import Projections, format_of, joined
from xnpy import Tensor, nn

_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class Mlp:
    def __init__(self, config: Config, checkpoint: Checkpoint, layer: str) -> None:
        width, hidden, bias = config.width, config.hidden, config.mlp_bias
        self.gate_and_up = Projections(
            *(checkpoint.linear(f"{layer}.mlp.{part}_proj", hidden, width, bias=bias) for part in ("gate", "up"))
        )
        self.down = checkpoint.linear(f"{layer}.mlp.down_proj", width, hidden, bias=bias)
        self.activation = config.activation

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x)
        return self.down(nn.gated_activation(gate, up, activation=self.activation))


def _whole(checkpoint: Checkpoint, name: str, part: str) -> str | None:
    """The name of a tensor that holds a part of all the experts, if the checkpoint has one."""
    stem = f"{name}.experts.{part}_proj"
    return next((each for each in (stem, f"{stem}.weight") if each in checkpoint.left), None)


def _stacked(checkpoint: Checkpoint, name: str, part: str, experts: int, *shape: int) -> nn.Weight:
    """A weight of shape (experts, out, in). The hub's folders have a tensor for each expert."""
    if whole := _whole(checkpoint, name, part):
        return checkpoint.matrix(whole, experts, *shape)
    own = (
        _MIXTRAL_NAMES[part] if f"{name}.experts.0.{_MIXTRAL_NAMES[part]}.weight" in checkpoint.left else f"{part}_proj"
    )
    rows = joined([checkpoint.matrix(f"{name}.experts.{index}.{own}.weight", *shape) for index in range(experts)])
    return rows.reshape((experts, *shape))


class Experts:
    """A router picks a few MLPs for each token, and their results are summed in its proportions."""

    def __init__(self, config: Config, checkpoint: Checkpoint, layer: str) -> None:
        self.config, experts, width, hidden = config, config.experts, config.width, config.hidden
        is_mixtral = f"{layer}.block_sparse_moe.gate.weight" in checkpoint.left
        name = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
        # The router is never quantized: it is small, and its errors would pick other experts.
        self.router = nn.Linear(checkpoint.tensor(f"{name}.gate.weight", experts, width))
        if both := _whole(checkpoint, name, "gate_up"):
            self.gate_and_up = [checkpoint.matrix(both, experts, 2 * hidden, width)]
        else:
            gate, up = (_stacked(checkpoint, name, part, experts, hidden, width) for part in ("gate", "up"))
            self.gate_and_up = [joined([gate, up])] if format_of(gate) == format_of(up) else [gate, up]
        self.down = _stacked(checkpoint, name, "down", experts, width, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        config, tokens = self.config, xnpy.reshape(x, (-1, x.shape[-1]))
        scores = xnpy.astype(self.router(tokens), x.dtype.compute, copy=False)
        shares, ids = xnpy.top_k(nn.softmax(scores), config.experts_used)
        if config.shares_sum_to_one:
            shares = shares / xnpy.sum(shares, axis=-1, keepdims=True)
        products = [nn.expert_linear(tokens, weight, ids) for weight in self.gate_and_up]
        gate, up = products[0][..., : config.hidden], products[-1][..., -config.hidden :]
        results = nn.expert_linear(nn.gated_activation(gate, up, activation=config.activation), self.down, ids)
        mixed = xnpy.sum(results * xnpy.astype(shares, x.dtype, copy=False)[..., None], axis=1)
        return xnpy.reshape(mixed, x.shape)
