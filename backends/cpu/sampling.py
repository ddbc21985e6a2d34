"""Sampling."""

from typing_extensions import override

from xnpy.backends.cpu.entry import this_thread
from xnpy.backends.cpu.launch import kernel_for, raise_if_reported
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.backends.optional import address_of, number_of
from xnpy.core.backend import Backend
from xnpy.core.scalars import as_signed


class SamplingOps(Backend[CpuStorage]):
    @override
    def sample(
        self,
        dst: CpuStorage,
        logits: CpuStorage,
        /,
        *,
        rows: int,
        cols: int,
        seed: int | CpuStorage,
        offset: int | CpuStorage = 0,
        temperature: float | CpuStorage = 1.0,
        top_k: int | CpuStorage = 0,
        top_p: float | CpuStorage = 1.0,
        min_p: float | CpuStorage = 0.0,
    ) -> None:
        kernel_for("sampling.sample", logits.dtype).run(
            rows,
            1000 + 2 * cols,
            dst=dst.byte_offset,
            logits=logits.byte_offset,
            seeds=address_of(seed),
            offsets=address_of(offset),
            top_ks=address_of(top_k),
            temperatures=address_of(temperature),
            top_ps=address_of(top_p),
            min_ps=address_of(min_p),
            fault=this_thread.fault.address,
            cols=cols,
            seed=as_signed(int(number_of(seed))),
            offset=number_of(offset),
            top_k=number_of(top_k),
            temperature=number_of(temperature),
            top_p=number_of(top_p),
            min_p=number_of(min_p),
        )
        raise_if_reported("sample")
