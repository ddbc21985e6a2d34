"""From a kernel's IR to an object file."""

import functools
from typing import Any

import llvmlite.binding as llvm

from xnpy.kernels.cpu.target import Target


def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple())
    features = [*(f"+{each}" for each in target.features), *(f"-{each}" for each in target.missing)]
    # LLVM's loader can place x86 code anywhere only with these two models.
    relocation = "static" if target.architecture == "x86-64" else "default"
    return family.create_target_machine(target.cpu, ",".join(features), 3, relocation, "jitdefault", jit=True)


_shared_machine = functools.cache(target_machine)


def object_file(ir: str, target: Target) -> bytes:
    """Raises RuntimeError for IR that is not valid."""
    machine = _shared_machine(target)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{ir}')
    module.triple = machine.triple
    module.verify()
    _check_intrinsics(module)
    _optimise(module, machine)
    code: bytes = machine.emit_object(module)
    return code


def _check_intrinsics(module: Any) -> None:
    """LLVM gives attributes to each intrinsic that it knows. It would compile any other as a call to address 0."""
    for function in module.functions:
        if function.name.startswith("llvm.") and not any(function.attributes):
            raise RuntimeError(f"LLVM has no intrinsic {function.name}")


def _optimise(module: Any, machine: Any) -> None:
    """The part of LLVM's -O2 that simplifies a function. The rest would add half as much time again, and no speed."""
    options = llvm.create_pipeline_tuning_options(2)
    # Kernels spell out their vectors and unroll what pays. More copies of their loops only take longer to compile.
    options.loop_unrolling = False
    across_functions = llvm.create_new_module_pass_manager()
    across_functions.add_always_inliner_pass()
    across_functions.add_sroa_pass()
    across_functions.add_ipsccp_pass()
    across_functions.run(module, llvm.create_pass_builder(machine, options))
    for function in module.functions:
        if not function.is_declaration:
            builder = llvm.create_pass_builder(machine, options)
            builder.getFunctionPassManager().run(function, builder)
