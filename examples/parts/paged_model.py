"""Running the scheduler's steps on the device, over a cache of pages."""

import itertools

import numpy as np

import xnpy
from parts.llama_model import Layer, Llama
from parts.sampling import Sampler
from parts.scheduler import Ints, Limits, Step
from xnpy import Tensor, nn

SIZES = 8, 32, 128, 256, 512, 1024, 2048, 4096
"""A replayed step is padded to one of these, or to its limit. Each size costs a recording, so they are few."""


def page_bytes(model: Llama, page_size: int) -> int:
    config = model.config
    return 2 * config.layers * page_size * config.kv_heads * config.head_dim * model.dtype.itemsize


def _padded(values: Ints, size: int, filler: int = 0) -> Ints:
    return np.concatenate([values.ravel(), np.full(size - values.size, filler)])


class PagedModel:
    def __init__(self, model: Llama, limits: Limits, sampler: Sampler, *, replay: bool) -> None:
        """With `replay`, steps are padded and compiled. That pays on a GPU, where the host is the bottleneck."""
        self.model, self.limits, self.sampler, self.replay = model, limits, sampler, replay
        # One extra page, which the scheduler does not know, takes the keys and values of padding tokens.
        shape = limits.pages + 1, limits.page_size, model.config.kv_heads, model.config.head_dim
        self.pages = [[xnpy.empty(shape, dtype=model.dtype, device=model.device) for _ in "kv"] for _ in model.layers]
        self.tables = model.rotary_tables(limits.most_pages * limits.page_size)
        self.last_chosen = xnpy.zeros(limits.batch, dtype=xnpy.int64, device=model.device)
        self.run = xnpy.compile(self._run) if replay else self._run

    def __call__(self, step: Step, seeds: Ints) -> Tensor:
        """Queue a step, given each row's seed. The result starts with each row's token."""
        limits, tokens, rows = self.limits, len(step.ids), len(step.requests)
        one_each = tokens == rows
        if self.replay:
            limit = limits.batch if one_each else limits.step_tokens
            tokens = min(size for size in (*SIZES, limit) if size >= tokens)
            rows = tokens if one_each else min(tokens, limits.batch)
        # Padding rows have no tokens and no keys. Padding tokens belong to no row.
        numbers = [
            _padded(step.ids, tokens),
            _padded(step.positions, tokens),
            _padded(step.slots, tokens, limits.pages * limits.page_size),
            _padded(np.cumsum(step.counts) - step.counts, rows + 1, len(step.ids)),
            _padded(step.lengths, rows),
            _padded(seeds, rows),
            _padded(step.table, rows * limits.most_pages),
        ]
        upload = xnpy.asarray(np.concatenate(numbers), device=self.model.device)
        return self.run(upload, (0, *itertools.accumulate(map(len, numbers))), one_each)

    def _run(self, upload: Tensor, edges: tuple[int, ...], one_each: bool) -> Tensor:
        ids, positions, slots, starts, lengths, seeds, table = (upload[a:b] for a, b in itertools.pairwise(edges))
        model, table = self.model, xnpy.reshape(table, (len(lengths), -1))
        cos, sin = (xnpy.take(each, positions, axis=0)[:, None] for each in self.tables)
        page, slot = slots // self.limits.page_size, slots % self.limits.page_size

        def attend(layer: Layer, *qkv: Tensor) -> Tensor:
            # Each token poses as a sequence with a cache of one step, so that one kernel rotates both q and k.
            q, k, v = (x[:, :, None] for x in qkv)
            new_k, new_v = (xnpy.empty(k.shape, dtype=k.dtype, device=k.device) for _ in "kv")
            q = nn.rope_and_cache(q, k, v, cos, sin, new_k, new_v, interleaved=model.config.interleaved)[:, :, 0]
            k_pages, v_pages = self.pages[layer.index]
            k_pages[page, slot], v_pages[page, slot] = new_k[:, :, 0], new_v[:, :, 0]
            q_starts = None if one_each else starts
            return nn.paged_attention(q, k_pages, v_pages, table, lengths, q_starts=q_starts, **layer.scoring)

        hidden = model.forward(xnpy.where(ids < 0, xnpy.take(self.last_chosen, xnpy.minimum(ids, 0)), ids), attend)
        if not one_each:
            hidden = xnpy.take(hidden, starts[1:] - 1, axis=0)
        chosen = self.sampler(model.logits(hidden), lengths, seeds)
        # The next step may run before the host has seen a NO_TOKEN, so it needs a valid id.
        self.last_chosen[: len(chosen)] = xnpy.maximum(chosen, 0)
        return chosen
