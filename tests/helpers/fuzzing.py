"""Valid calls of every op, spoiled at random and judged by the reference.

python tests/helpers/fuzzing.py BACKEND FIRST_SEED STOP_SEED prints each fault, and then a tally as JSON.
"""

import collections
import faulthandler
import functools
import json
import sys
import traceback
import warnings

import numpy as np
from spoiled_calls import FAMILIES, Alias, Buffer, Calls, apply, built

import xnpy
from xnpy.conformance.reference import REFERENCE
from xnpy.conformance.tolerance import narrow, widen, worst_mismatch
from xnpy.core.rules import OPS as RECORDS
from xnpy.plugin import Layout, ProgramPlan, Rope

OPS = sorted(RECORDS)
GUARD = 64
SECONDS_TO_HANG = 120
"""For one call, which may have to compile its kernels."""


class Guarded:
    """A buffer on a device, between two zones that must not change."""

    def __init__(self, backend, buffer, rng):
        if buffer.foreign:
            backend = xnpy.backend("cpu" if backend.name == "numpy" else "numpy")
        self.backend, self.inside = backend, slice(GUARD, GUARD + buffer.count)
        self.before = np.full(buffer.count + 2 * GUARD, 77).astype(buffer.dtype.numpy)
        self.before[self.inside] = narrow(buffer.data.draw(rng, buffer.dtype, buffer.count), buffer.dtype)
        self.whole = backend.from_numpy(self.before)
        self.storage = backend.slice(self.whole, offset=GUARD, count=buffer.count)
        self.storage.readonly = buffer.readonly

    @functools.cached_property
    def after(self):
        return self.backend.to_numpy(self.whole)

    def check_unchanged_but_for(self, written):
        bits = f"u{self.before.itemsize}"
        changed = self.after.view(bits) != self.before.view(bits)
        changed[self.inside][written] = False
        assert not changed.any(), f"a stray write at {np.flatnonzero(changed) - GUARD}"


def plain(value):
    return value.item() if isinstance(value, np.generic) else value


def wrapped(value):
    return (value + 2**63) % 2**64 - 2**63


def is_empty(size):
    size = getattr(size, "rope", getattr(size, "after", size))
    size = size.shape if isinstance(size, ProgramPlan) else size
    if isinstance(size, Layout) or hasattr(size, "dst") or isinstance(size, Rope):
        return not getattr(size, "dst", size).size
    return 0 in size if np.iterable(size) else size == 0


def check_storage_op(backend, op, values, returned, buffers):
    """The ops that the reference lacks. Returns what was written to the first argument."""
    first = values[0]
    if op == "upload":
        np.testing.assert_array_equal(buffers[0].after[buffers[0].inside][: values[1].size], values[1].ravel())
        return slice(values[1].size)
    if op == "alloc_uninit":
        assert (returned.dtype, len(returned)) == (first, values["count"])
    elif op == "cst":
        wanted = np.full(values["count"], (float if first.is_float else int)(values["value"]), first.numpy)
        np.testing.assert_array_equal(backend.to_numpy(returned), wanted)
    elif op == "slice":
        assert len(returned) == values["count"]
        np.testing.assert_array_equal(backend.to_numpy(returned), first[values["offset"] :][: values["count"]])
    elif op in ("from_numpy", "to_numpy"):
        np.testing.assert_array_equal(returned if op == "to_numpy" else backend.to_numpy(returned), first.ravel())
    else:
        assert returned == (first.size if op == "storage_len" else first.size == 0)
    return slice(0)


def check_ids(op, values):
    """The reference trusts its ids, and might wrap a bad one just as a backend did."""
    if FAMILIES[op] is Calls.indexing:
        count = values["id_count"] * (1 if op.startswith("index") else values["outer"] * values["inner"])
        ids, low, high = values[2][:count], -values["dim"], values["dim"] - 1
    elif op == "attention" and values[5] is not None and values["plan"].k.size:
        ids, low, high = values[5][: values["plan"].k.shape[0]], 0, values["plan"].k.shape[2]
    elif op == "extended_attention" and values["plan"].k.size:
        plan = values["plan"]
        for starts, end in (values[7], plan.q.shape[2]), (values[8], plan.k.shape[2]):
            edges = [] if starts is None or not plan.sequences else [0, *starts[: plan.sequences + 1].tolist(), end]
            assert edges == sorted(edges), "bad starts were accepted"
        ids, low, high = np.array([] if values[5] is None else values[5][: plan.sequences]), 0, plan.most_keys
    elif op == "expert_gemm":
        ids, low, high = values[3][: values["plan"].ids.size], 0, values["plan"].experts - 1
    elif op == "rope_and_cache" and isinstance(values["pos"], np.ndarray):
        ids, low, high = values["pos"][: values["plan"].q.shape[0]], 0, values["plan"].last_pos
    elif isinstance(values.get("pos"), np.ndarray):
        batch, _, steps, _ = values["plan"].shape
        ids, low, high = values["pos"][:batch], 0, values["plan"].table_rows - steps
    else:
        return
    assert all(low <= each <= high for each in ids.tolist()), "a bad id was accepted"


def judge(backend, call, extent, rng):
    """Whether the call was accepted. Raises unless it was either right or refused."""
    op = call.function
    try:
        given = {key: built(value) for key, value in call.parts.items()}
    except xnpy.XnpyError:
        return False
    buffers = {key: Guarded(backend, value, rng) for key, value in given.items() if isinstance(value, Buffer)}
    values = {key: plain(value) for key, value in given.items()}
    for key, value in list(given.items()):
        if key in buffers:
            given[key], values[key] = buffers[key].storage, widen(buffers[key].before[buffers[key].inside])
        elif isinstance(value, Alias) and 0 in buffers:
            offset = min(value.offset, len(given[0]))
            given[key] = given[0].owner.slice(given[0], offset=offset, count=len(given[0]) - offset)
            values[key] = values[0][offset:]
    written, accepted = {}, False
    try:
        returned = apply(getattr(backend, op), given)
        backend.synchronize()
    except xnpy.IndexRangeError:
        written = dict.fromkeys(range(RECORDS[op].writes), slice(None))
    except xnpy.XnpyError as error:
        assert not isinstance(error, xnpy.DriverError), error
        assert not isinstance(error, MemoryError) or op not in REFERENCE, "tiny buffers ran out of memory"
    else:
        accepted = True
        if op not in REFERENCE:
            written[0] = check_storage_op(backend, op, values, returned, buffers)
        elif not any(is_empty(values[name]) for name in extent):
            check_ids(op, values)
            if op == "scale_add":
                values |= {
                    name: (float if given[0].dtype.is_float else wrapped)(values[name]) for name in ("scale", "add")
                }
            expected = apply(functools.partial(REFERENCE[op], given[0].dtype), values)
            for index, each in enumerate(expected if isinstance(expected, tuple) else [expected]):
                result = buffers[index].after[buffers[index].inside]
                assert not (mismatch := worst_mismatch(result, each, given[index].dtype)), mismatch
                written[index] = slice(each.values.size) if each.positions is None else each.positions
    for key, buffer in buffers.items():
        buffer.check_unchanged_but_for(written.get(key, slice(0)))
    return accepted


def call_for(seed):
    calls = Calls(seed)
    while True:
        try:
            return calls.call(OPS[seed % len(OPS)])
        except xnpy.XnpyError:
            continue  # A plan refused its extreme values before there were buffers to size.


def main(name, first, stop):
    backend, tally = xnpy.backend(name), {"right": collections.Counter(), "refused": collections.Counter()}
    warnings.simplefilter("ignore", xnpy.HostFallbackWarning)
    faulthandler.enable()
    for seed in range(int(first), int(stop)):
        call, extent = call_for(seed)
        # After a crash or a hang, the last of these names the call.
        print("seed", seed, file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_TO_HANG, exit=True)
        try:
            with np.errstate(all="ignore"):
                accepted = judge(backend, call, extent, np.random.default_rng(seed))
            tally["right" if accepted else "refused"][call.function] += 1
        except Exception:
            print(f"seed {seed}: {call}\n{traceback.format_exc(limit=-2)}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
