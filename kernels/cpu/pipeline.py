"""Numba cut down to a front end, so that a kernel with all its helpers is optimised once and assembled once.

Left to itself, Numba would do both for every helper and again for each kernel that calls it, and throw the code away.
"""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.target_extension import target_override

from xnpy.kernels.cpu.target import CPU_NAME, FEATURE_STRING


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        """Without the passes for closures, arrays, literals and `with`, which kernels do not use."""
        manager = PassManager("kernel")
        for each in (
            untyped_passes.TranslateByteCode, untyped_passes.FixupArgs, untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites, untyped_passes.ReconstructSSA, typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis, typed_passes.IRLegalization, typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):  # fmt: skip
            manager.add_pass(each)
        manager.finalize()
        return [manager]


@functools.cache
def lowered(function: Callable[..., Any], arguments: tuple[Any, ...], callable_from_c: bool) -> Any:
    """Numba's `CompileResult` for `function` on these argument types."""
    flags = compiler.Flags()
    # No exceptions and no allocations, so that the machine code needs nothing from Numba or Python when it runs.
    flags.error_model, flags.nrt = "numpy", False
    flags.no_compile, flags.no_cpython_wrapper, flags.no_cfunc_wrapper = True, True, not callable_from_c
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Library(target.codegen(), function.__qualname__)
    with global_compiler_lock, target_override("cpu"):
        result = compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library, _Pipeline)
        library.finalize()
    return result


def optimised(compiled: Any) -> str:
    """The IR of a function that is callable from C, and of all that it calls."""
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != compiled.fndesc.llvm_cfunc_wrapper_name:
            value.linkage = "internal"
    machine = llvm.Target.from_triple(module.triple).create_target_machine(CPU_NAME, FEATURE_STRING, 3)
    options = llvm.create_pipeline_tuning_options(2)
    # Kernels spell out their vectors and unroll what pays. More copies of their loops only take longer to compile.
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return str(module)
