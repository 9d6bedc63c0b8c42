"""Prices the operations of a trace as an H100 would run them, at three fixed rates."""

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PRODUCT_FLOPS, ATTENTION_FLOPS, BYTES = 700e12, 300e12, 2.8e12
# The data sheet's ratio. Only the FP8 rows depend on it.
FP8_SPEEDUP = 2
# A backward pass makes the scores again, and then takes four products.
_ATTENTION_BACKWARD = 2.5
_MOVE_NOTHING = ("empty", "new_empty", "_unsafe_view", "device")
# These read only as much of their input as they return.
_LOOKUPS = ("embedding", "index_select", "index", "gather", "nll_loss_forward")


def _bytes_of(values: Any) -> int:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return sum(min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes()) for tensor in tensors)


class PaperClock(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)
        # Of the samples in the pack that is running. A fake `cu_seqlens` has no values.
        self.lengths: tuple[int, ...] = ()
        # Inside a compiled region, the generated kernels are priced, and not the operations that they replace.
        self.in_compiled_region = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would do nothing while the clock runs."""
        return True

    def move(self, size: float) -> None:
        self.seconds["the rest"] += size / BYTES

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = function.__name__.split(".")[0]
        if name == "_local_scalar_dense":  # A fake tensor has no value to read.
            return 1.0
        result = function(*arguments, **options or {})
        if name in ("mm", "addmm", "addmm_"):
            self._multiply(*arguments[-2:])
        elif name == "add_product":
            self._multiply(*arguments[1:3])
        elif name.startswith("auto_functionalized"):  # That is `add_product` in a compiled region's graph.
            self._multiply(options["left"], options["right"])
        elif name == "_scaled_mm":
            self._multiply(arguments[0], arguments[1], speedup=FP8_SPEEDUP)
        elif "attention" in name:
            self._attend(query=arguments["backward" in name], is_backward="backward" in name)
        elif self.in_compiled_region or function.is_view or function.namespace == "prim":
            pass
        elif name in _LOOKUPS:
            self.move(2 * _bytes_of(result))
        elif name == "index_add_":  # It reads the new rows, and reads and writes the rows that they go to.
            self.move(3 * _bytes_of(arguments[3]))
        elif name == "copy_":
            self.move(_bytes_of(arguments))
        elif name != "scatter_add_" and not name.startswith(_MOVE_NOTHING):
            self.move(_bytes_of([arguments, result]))
        return result

    def _multiply(self, left: Tensor, right: Tensor, speedup: float = 1) -> None:
        self.seconds["products"] += 2 * left.numel() * right.shape[1] / (PRODUCT_FLOPS * speedup)

    def _attend(self, query: Tensor, is_backward: bool) -> None:
        if query.ndim == 3:  # The LLM's is [tokens, heads, head size], and causal.
            flops = 2 * sum(length**2 for length in self.lengths) * query.shape[1] * query.shape[2]
        else:  # The ViT's is [tiles, heads, positions, head size].
            flops = 4 * query.numel() * query.shape[2]
        self.seconds["attention"] += flops * (_ATTENTION_BACKWARD if is_backward else 1) / ATTENTION_FLOPS
