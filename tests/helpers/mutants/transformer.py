"""Faults in softmax, the norms, rope and attention."""

import numpy as np

from mutants.making import Base, as_tf32, changed, load, mutant, rounded, store, sum_in_order
from xnpy import plugin


def _mean(x):
    return x.mean(axis=1, keepdims=True)


@mutant("softmax/float32")
def softmax_starts_its_max_at_zero(self, dst, src, *, rows, cols):
    x = load(src, rows, cols)
    weights = np.exp(x - x.max(axis=1, keepdims=True, initial=0))
    store(dst, weights / weights.sum(axis=1, keepdims=True))


@mutant("softmax/float32")
def softmax_sums_in_order(self, dst, src, *, rows, cols):
    x = load(src, rows, cols)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    store(dst, weights / sum_in_order(weights, 1)[:, None])


@mutant("softmax/bfloat16")
def softmax_keeps_its_exponentials_in_dst(self, dst, src, *, rows, cols):
    x = load(src, rows, cols)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    store(dst, rounded(weights, dst.dtype) / weights.sum(axis=1, keepdims=True))


@mutant("softmax/float32")
def softmax_of_a_masked_row_is_zero(self, dst, src, *, rows, cols):
    masked = (load(src, rows, cols) == -np.inf).all(axis=1)
    Base.softmax(self, dst, src, rows=rows, cols=cols)
    dst.dense(rows, cols)[masked] = 0


@mutant("softmax/float32", complaint="must leave alone")
def softmax_shifts_its_input_in_place(self, dst, src, *, rows, cols):
    src.dense(rows, cols)[...] -= src.dense(rows, cols).max(axis=1, keepdims=True)
    Base.softmax(self, dst, src, rows=rows, cols=cols)


@mutant("rms_norm/float16")
def rms_norm_rounds_before_the_weight(self, dst, src, weight, *, rows, cols, eps):
    x = load(src, rows, cols)
    store(dst, rounded(x / np.sqrt(_mean(x * x) + eps), dst.dtype) * load(weight, cols))


@mutant("rms_norm/float32")
def rms_norm_adds_eps_after_the_root(self, dst, src, weight, *, rows, cols, eps):
    x = load(src, rows, cols)
    store(dst, x / (np.sqrt(_mean(x * x)) + eps) * load(weight, cols))


@mutant("rms_norm/float16")
def rms_norm_assumes_aligned_rows(self, dst, src, weight, **options):
    if src.byte_offset % 4:
        src = self.from_numpy(np.roll(src.array, 1))
    Base.rms_norm(self, dst, src, weight, **options)


@mutant("rms_norm/float32", complaint="longer storages")
def rms_norm_takes_its_width_from_the_weight(self, dst, src, weight, *, rows, cols, eps):
    x = load(src, rows, cols)
    store(dst, x / np.sqrt((x * x).sum(axis=1, keepdims=True) / weight.length + eps) * load(weight, cols))


@mutant("layer_norm/float32/large-mean")
def layer_norm_takes_one_pass(self, dst, src, weight, bias, *, rows, cols, eps, remove_mean):
    x = load(src, rows, cols)
    store(dst, (x - _mean(x)) / np.sqrt(_mean(x * x) - _mean(x) ** 2 + eps) * load(weight, cols) + load(bias, cols))


@mutant("layer_norm/float32/constant-rows,768")
def layer_norm_magnifies_the_rounding_of_its_mean(self, dst, src, weight, bias, *, rows, cols, eps, remove_mean):
    x = load(src, rows, cols)
    centred = x - _mean(x / 1024) * 1024
    store(dst, centred / np.sqrt(_mean(centred * centred) + eps) * load(weight, cols) + load(bias, cols))


@mutant("layer_norm/float32")
def layer_norm_that_keeps_the_mean_is_rms_norm(self, dst, src, weight, bias, *, remove_mean, **options):
    if remove_mean:
        Base.layer_norm(self, dst, src, weight, bias, **options)
    else:
        self.rms_norm(dst, src, weight, **options)
        dst.dense(options["rows"], options["cols"])[...] += load(bias, options["cols"])


@mutant("rope/")
def rope_shares_the_first_position(self, *buffers, plan, pos):
    Base.rope(self, *buffers, plan=plan, pos=pos if isinstance(pos, int) else int(pos.array[0]))


@mutant("rope_i")
def rope_i_assumes_that_tables_are_adjacent(self, *buffers, plan, pos):
    stride = plan.table_stride and plan.table_rows * plan.shape[3] // 2
    Base.rope_i(self, *buffers, plan=changed(plan, table_stride=stride), pos=pos)


@mutant("rope/float32", complaint="no IndexError")
def rope_clamps_a_bad_position(self, *buffers, plan, pos):
    if not isinstance(pos, int):
        pos = self.from_numpy(pos.array.astype(np.int64).clip(0, plan.table_rows - plan.shape[2]))
    Base.rope(self, *buffers, plan=plan, pos=pos)


@mutant("apply_causality_mask/float32")
def mask_adds_minus_infinity(self, dst, *, batch, queries, keys, offset):
    masked = np.arange(keys) > np.arange(queries)[:, None] + offset
    dst.dense(batch, queries, keys)[:, masked] += -np.inf


@mutant("attention/float32")
def attention_ignores_causal_beside_a_mask(self, *buffers, plan):
    Base.attention(self, *buffers, plan=changed(plan, causal=plan.causal and plan.mask is None))


@mutant("attention/float32")
def attention_scores_use_tf32(self, dst, q, k, *rest, plan):
    Base.attention(self, dst, as_tf32(self, q), k, *rest, plan=plan)


@mutant("attention/float32/merged-heads")
@plugin.accepts(options=["merged_heads"])
def attention_leaves_its_heads_apart(self, *buffers, plan):
    Base.attention(self, *buffers, plan=changed(plan, dst=plugin.Layout(plan.dst.shape)))


def _attention(backend, dst, q, k, v, mask, kv_len, plan, fault):
    """Attention in NumPy with one fault. Calls with a mask go to the base."""
    if mask is not None:
        return Base.attention(backend, dst, q, k, v, mask, kv_len, plan=plan)
    q, k, v = (plugin.widen(x.strided(layout)) for x, layout in ((q, plan.q), (k, plan.k), (v, plan.v)))
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    shared = np.arange(heads) % kv_heads if fault == "heads" else np.arange(heads) // (heads // kv_heads)
    used = np.full(batch, keys) if kv_len is None else kv_len.dense(batch).astype(np.int64)
    used, key = used.reshape(batch, 1, 1, 1), np.arange(keys)
    last = np.arange(queries)[:, None] - queries + (keys if fault == "alignment" else used)
    seen = (key < used) & ((key <= last) | (not plan.causal))
    scores = q @ k[:, shared].mT * plan.scale
    scores = np.where(seen, rounded(scores, dst.dtype) if fault == "scores" else scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    weights /= weights.sum(axis=3, keepdims=True)
    weights = weights if fault == "no key" else np.where(seen, weights, 0)
    v = (v if fault == "nan" else np.where(key[:, None] < used, v, 0))[:, shared]
    if fault == "accumulation" and keys > 4096 and queries * heads < 4:
        tiles = [weights[..., at : at + 64] @ v[:, :, at : at + 64] for at in range(0, keys, 64)]
        return store(dst, sum_in_order(np.array(tiles), 0, dst.dtype.numpy))
    return store(dst, weights @ v)


def _attention_mutant(name, cases, fault):
    def attention(self, *buffers, plan):
        _attention(self, *buffers, plan, fault)

    attention.__name__ = name
    mutant(f"attention/{cases}")(attention)


_attention_mutant("attention_deals_out_key_heads_in_turn", "float32", "heads")
_attention_mutant("attention_aligns_causal_without_kv_len", "float32", "alignment")
_attention_mutant("attention_gives_nan_for_no_key", "float32", "no key")
_attention_mutant("attention_multiplies_stale_values_by_zero", "float32/2x4x2x1x200", "nan")
_attention_mutant("attention_rounds_its_scores", "float16", "scores")
_attention_mutant("attention_adds_its_tiles_in_half", "float16/positive", "accumulation")
