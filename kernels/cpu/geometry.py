"""The records that kernels take as parameters.

A record is packed by the names of its fields, from any object that has them. So a caller passes its own layout or plan,
and a record here lists what the kernel reads of it.
"""

from typing import NamedTuple, TypeAlias

Two: TypeAlias = tuple[int, int]
Three: TypeAlias = tuple[int, int, int]
Four: TypeAlias = tuple[int, int, int, int]


class Matrices(NamedTuple):
    offset: int
    strides: Three
    """Between batches, rows and columns."""


class Product(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dst: Matrices
    lhs: Matrices
    rhs: Matrices


class ScaledProduct(NamedTuple):
    m: int
    n: int
    k: int
    block_rows: int
    block_cols: int


class Way(NamedTuple):
    """A kernel for some rows times one expert. Its work items are bands of `height` rows by `across` strips."""

    entry: int
    first_word: int
    words: int
    """Where its arguments lie in `blocks`. They begin with dst, src and the weight."""
    m: int
    """Which of those words is the number of rows."""
    height: int
    across: int
    src_pitch: int


class Experts(NamedTuple):
    total: int
    pitch: int
    dst_pitch: int
    """The bytes between two experts' weights, and between two rows of dst. A way's `src_pitch` is in bytes too."""
    few: int
    """An expert with up to this many rows takes the way for few."""
    reading: int
    """What reading an expert costs, in rows."""


class TiledAxis(NamedTuple):
    """One of the two axes that a walk's tiles span."""

    axis: int
    extent: int
    tile: int


class IndexedAxis(NamedTuple):
    """An axis's length, and each operand's stride along it."""

    extent: int
    table: int
    picked: int
    ids: int


class IndexedBlocks(NamedTuple):
    """How an indexing op is cut into blocks. The ids name `dim` rows of the table, which are `step` apart."""

    dim: int
    step: int
    along: IndexedAxis
    columns: IndexedAxis
    width: int
    strips: int
    rank: int
    """How many further axes there are."""


class Heads(NamedTuple):
    """A layout of (batch, heads, steps, dim)."""

    offset: int
    shape: Four
    strides: Four


class Dense(NamedTuple):
    shape: Four


class Attention(NamedTuple):
    dst: Heads
    q: Heads
    k: Heads
    v: Heads
    sequences: int
    most_keys: int
    reach: Two


class Scoring(NamedTuple):
    scale: float
    """Already divided by `softcap`, if there is one."""
    softcap: float
    """0 for none."""


class Tables(NamedTuple):
    table_width: int
    table_stride: int


class RopeCache(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    v_cache: Dense
    rope: Tables
    last_pos: int


class Pool(NamedTuple):
    src: Dense
    dst: Dense
    window: Two
    stride: Two
    padding: Two


class Axis(NamedTuple):
    """A convolution's height or width. Output o and tap t read input o * stride + t * dilation + origin."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    origin: int
    src_stride: int
    dst_stride: int


class Channels(NamedTuple):
    """A convolution's groups, the channels in each, and the strides between images and between channels."""

    groups: int
    inputs: int
    outputs: int
    src_batch: int
    src_channel: int
    dst_batch: int
    dst_channel: int


class Filters(NamedTuple):
    """The strides of a convolution's weight."""

    group: int
    output: int
    input: int
    down: int
    across: int
    is_dense: bool


class Repeats(NamedTuple):
    """Along one axis of a convolution, tap t + `period` reads what tap t reads `shift` positions on."""

    period: int
    shift: int
    reach: int
    """The shift of the last tap against the first."""


class Unfolding(NamedTuple):
    """How a convolution's taps share copies of their input, and how many are made at a time."""

    pitch: int
    """The positions from one line of the output to the next."""
    down: Repeats
    across: Repeats
    channels: int
    taps: int
    """How many channels, and taps of each, are unfolded at a time. Taps are split only if `channels` is 1."""
