"""Sampling."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import FLOATS, Template, each, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.optional import address_of, number_of

_DRAW: Final = Template("sampling.cu", "draw_tokens", each(FLOATS))
_OPTIONS: Final = Struct("sampling.cu", "Sampling")
_MOST_THREADS, _RUN = constant("sampling.cu", "SAMPLING_THREADS"), constant("sampling.cu", "RUN")


class SamplingOps(CudaOps):
    @override
    def sample(
        self,
        dst: CudaStorage,
        logits: CudaStorage,
        /,
        *,
        rows: int,
        cols: int,
        seed: int | CudaStorage,
        offset: int | CudaStorage = 0,
        temperature: float | CudaStorage = 1.0,
        top_k: int | CudaStorage = 0,
        top_p: float | CudaStorage = 1.0,
        min_p: float | CudaStorage = 0.0,
    ) -> None:
        stream = self._stream
        options = _OPTIONS.of(
            seeds=address_of(seed),
            offsets=address_of(offset),
            top_ks=address_of(top_k),
            temperatures=address_of(temperature),
            top_ps=address_of(top_p),
            min_ps=address_of(min_p),
            fault=stream.fault_address(),
            seed=number_of(seed),
            offset=number_of(offset),
            op=OP_CODES["sample"],
            top_k=number_of(top_k),
            temperature=number_of(temperature),
            top_p=number_of(top_p),
            min_p=number_of(min_p),
        )
        # With more rows than processors, smaller blocks fill each other's waits.
        threads = min(32 * -(-cols // (32 * _RUN)), _MOST_THREADS // (1 if rows <= stream.device.processors else 2))
        _DRAW.launch(
            stream,
            (NAMES[logits.dtype],),
            grid_of(rows, threads),
            dst=dst.byte_offset,
            logits=logits.byte_offset,
            cols=cols,
            options=options,
        )
