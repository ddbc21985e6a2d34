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
    machine = _shared_machine(target)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{ir}')
    module.triple = machine.triple
    module.verify()
    options = llvm.create_pipeline_tuning_options(2)
    # Kernels spell out their vectors and unroll what pays. More copies of their loops only take longer to compile.
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code
