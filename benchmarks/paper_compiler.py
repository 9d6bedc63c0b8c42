"""Runs torch.compile's own code generator for an H100 that is not there.

It gives the Triton kernels that a GPU would run, and the bytes that they move. It reaches into Inductor's internals,
and is known to work with torch 2.11 and 2.14.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._inductor import compile_fx as inductor
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map

from benchmarks.paper_clock import PaperClock
from internvl_train.model.blocks import kernels

_GPU = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_multiprocessor=233472,
    shared_memory_per_block_optin=232448,
)


class _Generated(BaseException):
    """Ends a compilation once its code exists, before anything tries to load that onto a GPU."""


@dataclass
class PaperCompiler:
    clock: PaperClock
    # The source of each Triton kernel that was generated.
    sources: set[str] = field(default_factory=set)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside it, the blocks' compiled regions run on fake tensors and charge the clock."""
        compile_with = torch.compile

        def compile_on_paper(method: Any, options: dict[str, Any], **settings: Any) -> Any:
            def backend(graph: Any, inputs: Any) -> Any:
                compile_graph: Any = self._compile_graph
                return inductor.compile_fx(graph, inputs, compile_graph, options | {"force_disable_caches": True})

            return compile_with(method, backend=backend, **settings)

        kernels.compiled.cache_clear()
        try:
            with patch.object(torch, "compile", compile_on_paper):
                yield
        finally:
            kernels.compiled.cache_clear()
            torch.compiler.reset()

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Callable[..., Any]:
        """Take a forward or a backward graph, which was traced on the CPU."""
        lowering = self._generate(graph, inputs, settings)
        placeholders = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

        def run(values: list[Any]) -> Any:
            pairs = zip(placeholders, values, strict=True)
            sizes = {symbol.node.expr: value for symbol, value in pairs if isinstance(symbol, torch.SymInt)}
            self.clock.move(_bytes_moved(lowering, sizes))
            with patch.object(self.clock, "in_compiled_region", True):
                return graph(*values)

        vars(run)["_boxed_call"] = True
        return run

    def _generate(self, graph: torch.fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> GraphLowering:
        def stop_after_codegen(lowering: GraphLowering) -> None:
            lowering.codegen()
            raise _Generated(lowering)

        on_gpu = copy.deepcopy(graph)
        for node in on_gpu.graph.nodes:
            node.args, node.kwargs = tree_map(_on_gpu, (node.args, node.kwargs))
            node.meta["val"] = tree_map(_on_gpu, node.meta.get("val"))
        on_gpu.recompile()
        gpu_inputs = [node.meta["val"] for node in on_gpu.graph.find_nodes(op="placeholder")]
        try:
            with _pretending_h100(), patch.object(GraphLowering, "compile_to_module", stop_after_codegen):
                inductor.compile_fx_inner(on_gpu, gpu_inputs, **settings)
        except _Generated as generated:
            lowering: GraphLowering = generated.args[0]
            self.sources |= {
                source.replace("Placeholder.KERNEL_NAME", name).replace("Placeholder.DESCRIPTIVE_NAME", name)
                for source, name in lowering.wrapper_code.src_to_kernel.items()
            }
            return lowering
        raise AssertionError("Inductor generated no code.")

    def build_for_sm90(self) -> int:
        """Compile each generated kernel to machine code, in its first configuration. Return how many there are."""
        with _pretending_h100():
            for source in self.sources:
                module = PyCodeCache.load(source)
                (kernel,) = (value for value in vars(module).values() if hasattr(value, "_precompile_config"))
                binary = kernel._precompile_config(kernel.configs[0]).kernel
                assert ".target sm_90" in binary.asm["ptx"]
        return len(self.sources)


def _on_gpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _GPU
    if not isinstance(value, torch._subclasses.FakeTensor):
        return value
    with value.fake_mode:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_GPU)


def _bytes_moved(lowering: GraphLowering, sizes: dict[sympy.Expr, int]) -> int:
    """Ask Inductor what its generated kernels read and write, at these sizes."""
    sizevars = lowering.sizevars
    known = {sizevars.simplify(symbol): size for symbol, size in sizes.items()}

    def size_of(expression: Any, **_: Any) -> int:
        return int(sympy.sympify(sizevars.simplify(sympy.sympify(expression))).subs(known))

    total = 0
    with V.set_graph_handler(lowering), patch.object(sizevars, "optimization_hint", size_of):
        for node in lowering.scheduler.nodes:
            # The clock prices matrix products itself. Any other call of a library moves its bytes too.
            target = str(getattr(node.node, "op_overload", ""))
            if not (node.is_extern() and any(word in target for word in ("mm", "add_product"))):
                total += sum(node.get_read_write_buffer_accesses(include_reads=True, include_writes=True).values())
    return total


@contextmanager
def _pretending_h100() -> Iterator[None]:
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "torch.cuda.get_device_properties": _H100,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        f"{interface}.get_device_properties": _H100,
        f"{interface}.current_device": 0,
        f"{interface}.is_bf16_supported": True,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.compile_fx.get_cuda_device_context": nullcontext(),
        "torch.utils._triton.triton_hash_with_backend": "paper",
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, return_value=answer))
        stack.enter_context(torch._inductor.config.patch(compile_threads=1, use_static_triton_launcher=False))
        yield
