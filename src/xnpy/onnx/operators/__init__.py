"""The operators, by family. Importing them fills the table."""

from xnpy.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolutions,
    creation,
    detection,
    indexing,
    logic,
    norms,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    spectra,
)
