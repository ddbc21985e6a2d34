"""Faults in extended attention, products with experts, and sampling."""

import numpy as np

from mutants.making import Base, as_tf32, changed, load, mutant, rounded, store
from xnpy import bfloat16, plugin

_BUFFERS = "dst", "q", "k", "v", "mask", "kv_len", "sinks", "q_starts", "kv_starts", "block_table"


def _attention(cases="", **expectations):
    """Register a function that changes a call's arguments, by name, before a right backend gets them."""

    def register(spoil):
        @plugin.accepts(options=["packed", "paged"])
        def faulty(self, *buffers, plan):
            given = dict(zip(_BUFFERS, buffers, strict=True))
            # The default comes back here with one sequence at a time.
            if plan.is_batched != bool(cases):
                given |= spoil(self, plan, **given)
            Base.extended_attention(self, *map(given.get, _BUFFERS), plan=given.get("plan", plan))

        faulty.__name__ = spoil.__name__
        return mutant(f"extended_attention/float32/{cases}", **expectations)(faulty)

    return register


@_attention()
def window_is_one_key_too_wide(self, plan, **_):
    return {"plan": changed(plan, window=plan.window and plan.window + 1)}


@_attention()
def window_implies_causal(self, plan, **_):
    return {"plan": changed(plan, causal=plan.causal or plan.window is not None)}


@_attention()
def softcap_comes_before_the_scale(self, plan, **_):
    return {"plan": changed(plan, softcap=plan.softcap and plan.softcap * abs(plan.scale))}


@_attention()
def sinks_are_scaled_like_scores(self, plan, sinks, **_):
    return {"sinks": sinks and self.from_numpy(sinks.array * np.float32(plan.scale))}


@_attention()
def sinks_go_by_key_head(self, plan, sinks, **_):
    heads, kv_heads = plan.q.shape[1], plan.k.shape[1]
    return {"sinks": sinks and self.from_numpy(sinks.array[np.arange(heads) * kv_heads // heads])}


@_attention("packed")
def packed_keys_start_where_the_queries_do(self, plan, q_starts, **_):
    return {"kv_starts": self.from_numpy(np.minimum(q_starts.array, plan.k.shape[2]))}


@_attention("paged")
def pages_are_taken_to_be_in_order(self, plan, block_table, **_):
    first = block_table.dense(plan.sequences, plan.most_pages)[:, :1].astype(np.int64)
    return {"block_table": self.from_numpy((first + np.arange(plan.most_pages)) % plan.k.shape[0])}


@_attention("paged")
def last_page_counts_whole(self, plan, kv_len, **_):
    size = plan.k.shape[2]
    return {"kv_len": self.from_numpy(-(-kv_len.array.astype(np.int64) // size) * size)}


@_attention("bad-block_table", complaint="no IndexError")
def negative_pages_count_from_the_end(self, plan, block_table, **_):
    pages = block_table.array.astype(np.int64)
    return {"block_table": self.from_numpy(np.where(pages < 0, pages + plan.k.shape[0], pages))}


@_attention("bad-q_starts", complaint="no IndexError")
def starts_that_decrease_give_an_empty_sequence(self, plan, q_starts, **_):
    return {"q_starts": self.from_numpy(np.maximum.accumulate(q_starts.array))}


@mutant("extended_attention/float32/packed")
@plugin.accepts(options=["packed", "paged"])
def queries_of_no_sequence_are_left_unwritten(self, dst, *buffers, plan):
    before, starts = dst.strided(plan.dst).copy(), buffers[6]
    end = plan.q.shape[2] if starts is None else starts.array[plan.sequences]
    Base.extended_attention(self, dst, *buffers, plan=plan)
    dst.strided(plan.dst)[:, :, end:] = before[:, :, end:]


@mutant("rope/float32")
@plugin.accepts(options=["partial_rotation"])
def partial_rope_leaves_the_rest_unwritten(self, dst, *buffers, plan, pos):
    rest = dst.dense(*plan.shape)[..., 2 * plan.table_width :]
    before = rest.copy()
    Base.rope(self, dst, *buffers, plan=plan, pos=pos)
    rest[...] = before


@mutant("expert_gemm/float32")
def experts_share_a_token_s_first_row(self, dst, src, weight, ids, *, plan):
    rows = load(src, *plan.src.shape)
    if rows.ndim == 3:
        rows[...] = rows[:, :1]
    Base.expert_gemm(self, dst, self.from_numpy(rows), weight, ids, plan=plan)


@mutant("expert_gemm/float32")
def experts_drop_tokens_past_a_capacity(self, dst, src, weight, ids, *, plan):
    Base.expert_gemm(self, dst, src, weight, ids, plan=plan)
    chosen = ids.dense(plan.ids.size)
    for expert in np.unique(chosen):
        dst.dense(plan.ids.size, plan.n)[np.flatnonzero(chosen == expert)[128:]] = 0


@mutant("expert_gemm/float32")
def experts_use_tf32(self, dst, src, *rest, plan):
    Base.expert_gemm(self, dst, as_tf32(self, src), *rest, plan=plan)


@mutant("expert_gemm/float32/bad-id", complaint="no IndexError")
def a_negative_expert_counts_from_the_end(self, dst, src, weight, ids, *, plan):
    chosen = ids.array.astype(np.int64)
    wrapped = self.from_numpy(np.where(chosen < 0, chosen + plan.experts, chosen))
    Base.expert_gemm(self, dst, src, weight, wrapped, plan=plan)


def _per_row(option, rows):
    return option.dense(rows) if isinstance(option, plugin.Storage) else np.full(rows, option)


@mutant("sample/float32")
def sample_ranks_only_a_thousand_tokens(self, dst, logits, *, top_k, **options):
    counts = _per_row(top_k, options["rows"])
    capped = self.from_numpy(np.where((counts > 0) & (counts < 1000), counts, 1000))
    Base.sample(self, dst, logits, top_k=capped, **options)


@mutant("sample/float32")
def sample_takes_top_p_of_all_tokens(self, dst, logits, *, top_k, top_p, **options):
    rows, cols = options["rows"], options["cols"]
    heat = _per_row(options["temperature"], rows)[:, None]
    ranked = -np.sort(-load(logits, rows, cols).astype(float))
    running = np.cumsum(np.exp((ranked - ranked[:, :1]) / heat), axis=1)
    within = (running < _per_row(top_p, rows)[:, None] * running[:, -1:]).sum(axis=1) + 1
    counts = np.where(_per_row(top_k, rows) > 0, np.minimum(within, _per_row(top_k, rows)), 0)
    unfiltered = self.from_numpy(np.where(counts > 0, 1, _per_row(top_p, rows)).astype(np.float32))
    Base.sample(self, dst, logits, top_k=self.from_numpy(counts), top_p=unfiltered, **options)


@mutant("sample/float32")
def sample_mixes_the_row_into_its_own_seed(self, dst, logits, *, seed, **options):
    if isinstance(seed, plugin.Storage):
        seed = self.from_numpy(seed.dense(options["rows"]) ^ np.arange(options["rows"]))
    Base.sample(self, dst, logits, seed=seed, **options)


@mutant("sample/float32")
def sample_prefers_the_last_of_equal_logits(self, dst, logits, *, rows, cols, **options):
    Base.sample(self, dst, logits, rows=rows, cols=cols, **options)
    last = cols - 1 - load(logits, rows, cols)[:, ::-1].argmax(axis=1)
    store(dst, np.where(_per_row(options["temperature"], rows) == 0, last, dst.dense(rows)))


@mutant("sample/float32")
def sample_keeps_logits_in_bfloat16(self, dst, logits, **options):
    Base.sample(self, dst, self.from_numpy(rounded(logits.array, bfloat16)), **options)


@mutant("sample/float32/2x6", complaint="no IndexError")
def sample_skips_a_nan(self, dst, logits, **options):
    Base.sample(self, dst, self.from_numpy(np.where(np.isnan(logits.array), -np.inf, logits.array)), **options)
