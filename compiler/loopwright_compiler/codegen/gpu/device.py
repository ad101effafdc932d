"""The module of functions that run on a GPU: one or two versions of each kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from loopwright_compiler.codegen.gpu.alignment import Alignment
from loopwright_compiler.codegen.gpu.bulk import are_describable
from loopwright_compiler.codegen.gpu.kernels import Kernel
from loopwright_compiler.codegen.gpu.roles import with_roles
from loopwright_compiler.codegen.gpu.statements import MOST_BLOCKS, SHARED_MEMORY, Signature, ThreadEmitter
from loopwright_compiler.codegen.gpu.values import AMPERE
from loopwright_compiler.codegen.gpu.widths import Widths
from loopwright_compiler.codegen.lanes import Storage
from loopwright_compiler.codegen.text import Module
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.bulk import ROW_ALIGNMENT, TensorMap
from loopwright_compiler.ir.expr import TRUE, Buffer, Expr
from loopwright_compiler.ir.stmt import Allocate
from loopwright_compiler.pipeline.stage import Pipeline
from loopwright_runtime.cuda.target import Architecture
from loopwright_runtime.target import InstructionSet


def instruction_set(architecture: Architecture, *, is_specific: bool = False) -> InstructionSet:
    """Code that `is_specific` may use the instructions that later architectures lack, and runs on no other."""
    features = (AMPERE,) if architecture.capability >= 80 else ()
    name = f"sm_{architecture.capability}{'a' * is_specific}"
    return InstructionSet(architecture.name, "nvptx64-nvidia-cuda", name, features, 16, 0)


@dataclass(frozen=True, slots=True)
class Version:
    """A kernel's function. It may run if `condition` holds, and each of `pointers` is a multiple of its number."""

    name: str
    condition: Expr
    pointers: Mapping[Buffer, int]
    scratch_per_thread: Expr
    maps: tuple[TensorMap, ...]


class DeviceCode:
    """A program's kernels.

    A kernel's first version counts on what is usual: tensors and rows aligned for wide accesses, and indices that fit
    in 32 bits. Where a call might break that, there is a general version too.
    """

    def __init__(self, architecture: Architecture, prefix: str) -> None:
        self._architecture, self._prefix = architecture, prefix
        self._usual, self._general = Module(), Module()
        self._shared_alignment = 1
        self.is_specific = False

    @property
    def isa(self) -> InstructionSet:
        return instruction_set(self._architecture, is_specific=self.is_specific)

    def add(
        self, kernel: Kernel, outer: Mapping[Buffer, Storage], pipeline: Pipeline
    ) -> tuple[Signature, list[Version]]:
        self._shared_alignment = max(self._shared_alignment, kernel.shared.alignment)
        self.is_specific |= kernel.has_descriptors
        buffers = sorted(stmt.free_buffers(kernel), key=lambda buffer: buffer.id)
        shapes = {buffer: outer[buffer].shape for buffer in buffers}
        variables = stmt.free_variables(kernel).union(*[e.variables for shape in shapes.values() for e in shape])
        origins = [axis for axis in range(3) if pipeline.facts.upper(kernel.grid[axis]) > MOST_BLOCKS[axis]]
        signature = Signature(shapes, tuple(sorted(variables, key=lambda variable: variable.id)), tuple(origins))
        usual = self._version(
            kernel, signature, pipeline, f"{self._prefix}_{len(self._usual.definitions)}", may_assume=True
        )
        if usual.condition is TRUE and not usual.pointers:
            return signature, [usual]
        return signature, [usual, self._version(kernel, signature, pipeline, f"{usual.name}_general", may_assume=False)]

    def _version(
        self, kernel: Kernel, signature: Signature, pipeline: Pipeline, name: str, *, may_assume: bool
    ) -> Version:
        kernel = replace(kernel, body=with_roles(kernel.body, kernel.consumers, has_maps=may_assume))
        own = {part.buffer: part.shape for part in stmt.statements(kernel) if isinstance(part, Allocate)}
        widths = Widths(kernel, {**signature.shapes, **own}, pipeline.sizes if may_assume else ())
        tensors = {tensor.buffer for tensor in (*pipeline.inputs, *pipeline.results)}
        alignment = Alignment(kernel, {**signature.shapes, **kernel.shared.shapes}, tensors, may_assume=may_assume)
        module = self._usual if may_assume else self._general
        emitter = ThreadEmitter(module, self.isa, pipeline, kernel, widths, alignment)
        emitter.define(name, signature)
        multiples = [build.apply("eq", size % factor, 0) for size, factor in alignment.sizes.items()]
        maps = tuple(emitter.maps)
        condition = build.all_of([widths.condition, *multiples, are_describable(maps, signature.shapes)])
        pointers = alignment.pointers | {tensor_map.tensor: ROW_ALIGNMENT for tensor_map in maps}
        return Version(name, condition, pointers, emitter.workspace, maps)

    @property
    def text(self) -> str:
        """LLVM IR, in which the general versions come last."""
        return "\n\n".join(
            [
                f'target triple = "{self.isa.triple}"',
                f"{SHARED_MEMORY.name} = external addrspace(3) global [0 x i8], align {self._shared_alignment}",
                *self._usual.definitions,
                *self._general.definitions,
                *(self._usual.declarations | self._general.declarations),
                'attributes #0 = { convergent nounwind "no-builtins" }\n',
            ]
        )
