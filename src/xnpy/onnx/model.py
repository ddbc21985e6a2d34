"""What `load` returns."""

from collections.abc import Mapping
from typing import Any, final

from xnpy import Backend, Tensor
from xnpy.onnx.graph import Port
from xnpy.onnx.plan import Plan


@final
class Model:
    """A function from tensors by name to tensors by name, which `xnpy.compile` takes. Threads may share it."""

    # `compile` looks at all these attributes in each call: the tensors one by one, and the plan only for its identity.
    def __init__(self, plan: Plan, tensors: tuple[Tensor[Any], ...]) -> None:
        self._plan, self._tensors = plan, tensors

    @property
    def inputs(self) -> dict[str, Port]:
        """What a call takes, by name, in the graph's order."""
        return dict(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, Port]:
        """What a call gives, by name, in the graph's order."""
        return dict(self._plan.outputs)

    @property
    def device(self) -> Backend[Any]:
        """Where the weights are, and the outputs will be."""
        return self._plan.device

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor[Any]]:
        """An input is a tensor on the model's device, a NumPy array or a list. The outputs are fresh and contiguous."""
        return self._plan.run(self._tensors, inputs)

    def __deepcopy__(self, memo: object) -> "Model":
        """Nothing can change it."""
        return self

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {x}" for name, x in ports.items()) for ports in (self.inputs, self.outputs)
        )
        return f"<Model on {self.device.name}: ({inputs}) -> ({outputs})>"
