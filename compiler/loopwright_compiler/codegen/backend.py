"""From LLVM IR to machine code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from loopwright_runtime.target import InstructionSet


@cache
def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Addresses in a GPU's shared memory get 32 bits. No other back end reads this option.
    llvm.set_option("", "-nvptx-short-ptr")
    # Sinking moves a tile's multiply-adds to the loop's last block, one accumulator's chain after another. All their
    # operands are then alive at once, which nearly doubles the registers of a GPU's matrix product.
    llvm.set_option("", "-instcombine-code-sinking=false")
    # LLVM picks the oldest version of PTX that has the architecture, and that of sm_90 still lacks the bulk copies.
    features = "+ptx80" if isa.llvm_cpu == "sm_90" else ""
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        cpu=isa.llvm_cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _optimised(text: str, isa: InstructionSet) -> Iterator[llvm.ModuleRef]:
    machine = _machine(isa)
    # A context of its own takes the module's constants and types with it when it goes.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        # The loops arrive vectorized, unrolled and free of repeated work. LLVM's usual pipeline takes six times as
        # long as these passes, and compile time is tuning time.
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        yield module


def object_code(text: str, isa: InstructionSet) -> bytes:
    with _optimised(text, isa) as module:
        return bytes(_machine(isa).emit_object(module))


def assembly(text: str, isa: InstructionSet) -> str:
    with _optimised(text, isa) as module:
        return str(_machine(isa).emit_assembly(module))
