"""Products with chosen experts: the pairs are sorted by expert, and a kernel for plain products is called for each."""

from typing import Final

from xnpy.kernels.cpu.geometry import Experts, Way
from xnpy.kernels.cpu.language import Int64s, Pointer, Rest, call_entry, helper, kernel, stack_words

_MOST_WORDS: Final = 32
"""The longest block of arguments that a way may have."""


@kernel
def sort(
    start: int,
    stop: int,
    scratch: Pointer,
    ends: Int64s,
    sources: Int64s,
    places: Int64s,
    ids: Int64s,
    fault: Int64s,
    pairs: int,
    experts: int,
    pairs_per_row: int,
) -> None:
    """A counting sort of the pairs by expert, as one work item.

    It gives each pair's place in the order, the row of src for each place, and the place at which each expert ends.
    """
    for expert in range(experts):
        ends[expert] = 0
    for pair in range(pairs):
        if not 0 <= ids[pair] < experts:
            fault[0], fault[1] = 1, ids[pair]
            return
        ends[ids[pair]] += 1
    place = 0
    for expert in range(experts):
        place, ends[expert] = place + ends[expert], place
    for pair in range(pairs):
        place = ends[ids[pair]]
        places[pair], sources[place], ends[ids[pair]] = place, pair // pairs_per_row, place + 1


@helper
def _cost(ends: Pointer, expert: int, experts: Experts) -> int:
    rows = ends[expert] - (ends[expert - 1] if expert else 0)
    return rows + experts.reading if rows else 0


@kernel
def multiply(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Int64s,
    few_src: Int64s,
    many_src: Int64s,
    weight: Int64s,
    ends: Int64s,
    experts: Experts,
    few: Way,
    many: Way,
    shares: int,
    blocks: Rest,
) -> None:
    """A work item is one of `shares` equal shares of the whole cost, and may take part of an expert.

    The kernel works the cost out itself, as it depends on the ids. `blocks` holds the arguments of both ways.
    """
    total, block = 0, stack_words(_MOST_WORDS)
    for expert in range(experts.total):
        total += _cost(ends, expert, experts)
    # Costs are multiplied by `shares`, which keeps them whole.
    low, high = start * total, stop * total
    for expert in range(experts.total):
        first, cost = ends[expert - 1] if expert else 0, _cost(ends, expert, experts) * shares
        rows = ends[expert] - first
        if rows > 0 and low < cost and high > 0:
            way, src = (few, few_src) if rows <= experts.few else (many, many_src)
            for word in range(way.words):
                block[word] = blocks[way.first_word + word]
            block[0], block[1] = dst.address() + first * experts.dst_pitch, src.address() + first * way.src_pitch
            block[2], block[way.m] = weight.address() + expert * experts.pitch, rows
            items = (rows + way.height - 1) // way.height * way.across
            begin, end = max(low, 0) * items // cost, min(high, cost) * items // cost
            if begin < end:
                call_entry(way.entry, block.address(), begin, end, scratch)
        low, high = low - cost, high - cost
