"""Emits a GPU artifact's host code, which embeds the PTX and launches its kernels through the CUDA driver."""

from contextlib import ExitStack
from typing import Final

from loopwright_compiler.bundle import Bundle
from loopwright_compiler.codegen.entry import EXPORTED, Entries, Source, identifier
from loopwright_compiler.codegen.gpu import calls
from loopwright_compiler.codegen.gpu.audit import FAULT_RECORD
from loopwright_compiler.codegen.gpu.device import DeviceCode, Version
from loopwright_compiler.codegen.gpu.kernels import Kernel
from loopwright_compiler.codegen.gpu.maps import encoding_arguments, room_for_map
from loopwright_compiler.codegen.gpu.statements import MOST_BLOCKS
from loopwright_compiler.codegen.statements import ALIGNMENT, Emitter
from loopwright_compiler.codegen.text import Function, Module, Value, integer
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import FAULT_FLAG, ZERO, Const, Expr
from loopwright_compiler.ir.stmt import Allocate, Stmt
from loopwright_compiler.lower.program import Program
from loopwright_compiler.pipeline.stage import Pipeline, Tensor
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.target import Target

_NULL: Final = Value("ptr", 0, "null")
_USUAL: Final = Value("ptr", 0, "@library.usual")
_WHOLE: Final = Value("ptr", 0, "@library.whole")


def _record(version: Version) -> Value:
    return Value("ptr", 0, f"@kernel.{version.name}")


def _string(name: str, text: str) -> str:
    escaped = text.replace("\\", "\\5C").replace('"', "\\22").replace("\n", "\\0A")
    return f'{name} = private constant [{len(text) + 1} x i8] c"{escaped}\\00"'


def _checked(function: Function, callee: str, *arguments: Value) -> None:
    """Calls a function that gives a `CUresult`, and returns minus that unless it is 0."""
    status = function.let("i32", 0, f"call i32 {callee}({', '.join(map(str, arguments))})")
    fine, failed = function.label(), function.label()
    function.branch(function.compare("icmp eq", status, 0), fine, failed)
    function.begin(failed)
    function.do(f"ret {function.binary('sub', integer(0, 'i32'), status)}")
    function.begin(fine)


class Launcher(Entries):
    """Takes programs of `kernels`. `device` has their code, and `embedding` that as PTX gives the launcher's own."""

    def __init__(self, bundle: Bundle, target: GpuTarget, name: str) -> None:
        super().__init__(bundle, Target(target.launcher, 1))
        self._name, self._kernels = name, list[list[Version]]()
        self.device = DeviceCode(target.isa, identifier(name))
        self.module.definitions += [calls.TYPES, calls.LAUNCH, calls.FIND]
        self.emit()
        self._load()
        self._unload()

    def _emitter(self, pipeline: Pipeline) -> Emitter:
        return _HostEmitter(self.module, self._target, pipeline, self.device, self._kernels)

    def _passed(self, program: Program) -> tuple[Tensor, ...]:
        is_recording = FAULT_RECORD in stmt.free_buffers(program.run.body)
        return (*super()._passed(program), *[Tensor(FAULT_RECORD, ())] * is_recording)

    def _body(self, emitter: Emitter, name: str, body: Stmt) -> Expr:
        assert isinstance(emitter, _HostEmitter)
        return emitter.routine(body)

    def _load(self) -> None:
        function = Function(self.module)
        for usual, *_ in self._kernels:
            _checked(function, "@find", _record(usual))
        function.do("ret i32 0")
        function.define(f"{EXPORTED}load", "i32", exported=True)

    def _unload(self) -> None:
        function = Function(self.module)
        for version in [version for versions in self._kernels for version in versions]:
            function.store(Value("i64", 2, "zeroinitializer"), _record(version), 8)
        for library in (_USUAL, _WHOLE):
            _checked(function, "@release", library)
        function.do("ret i32 0")
        function.define(f"{EXPORTED}unload", "i32", exported=True)

    def embedding(self, ptx: str) -> Source:
        """The driver compiles a whole library at once, so general versions wait in a second until needed."""
        general = [version.name for _, *others in self._kernels for version in others]
        usual = ptx[: ptx.index(f".visible .entry {general[0]}(")] if general else ptx
        data = [_string("@ptx.whole", ptx), *([_string("@ptx.usual", usual)] if general else [])]
        for library, text in ((_USUAL, "@ptx.usual" if general else "@ptx.whole"), (_WHOLE, "@ptx.whole")):
            data.append(f"{library.name} = internal global %library {{ ptr null, ptr {text} }}")
        for versions in self._kernels:
            for version, library in zip(versions, (_USUAL, _WHOLE), strict=False):
                name = f"@name.{version.name}"
                fields = f"ptr null, i64 0, {library}, ptr {name}"
                data += [
                    _string(name, version.name),
                    f"{_record(version).name} = internal global %kernel {{ {fields} }}",
                ]
        self.module.definitions += data
        return self.source(self._name)


class _HostEmitter(Emitter):
    """Its pointers to tensors are the device's, and its `pool` is the stream."""

    def __init__(
        self, module: Module, target: Target, pipeline: Pipeline, device: DeviceCode, kernels: list[list[Version]]
    ) -> None:
        super().__init__(module, target, pipeline.facts)
        self._pipeline, self._device, self._kernels = pipeline, device, kernels

    def routine(self, body: Stmt) -> Expr:
        """Returns the bytes of workspace that it needs. The device's fault flag comes first there."""
        flag = self._taken = Const(ALIGNMENT) if FAULT_FLAG in stmt.free_buffers(body) else ZERO
        self.emit(body)
        return flag + self.workspace

    def emit(self, statement: Stmt) -> None:
        if isinstance(statement, Kernel):
            self._launch(statement)
        else:
            super().emit(statement)

    def _belongs_on_stack(self, statement: Allocate, size: Expr) -> bool:
        return False

    def _include(self, definition: str) -> None:
        if definition not in self.function.module.definitions:
            self.function.module.definitions.append(definition)

    def _suits(self, usual: Version) -> Value:
        function, suits = self.function, self.values.of(usual.condition)
        for buffer, alignment in usual.pointers.items():
            address = function.convert("ptrtoint", self.values.storage[buffer].pointer, "i64")
            is_aligned = function.compare("icmp eq", function.binary("and", address, alignment - 1), 0)
            suits = function.binary("and", suits, is_aligned)
        return suits

    def _maps(self, usual: Version, suits: Value) -> list[Value]:
        """The driver copies them at the launch. The general version takes none, and they may be impossible then."""
        places = [room_for_map(self.function) for _ in usual.maps]

        def encode() -> None:
            for place, tensor_map in zip(places, usual.maps, strict=True):
                _checked(self.function, "@cuTensorMapEncodeTiled", place, *encoding_arguments(self.values, tensor_map))

        if places:
            self._include(calls.ENCODE)
            self._either(suits, encode)
        return places

    def _launch(self, kernel: Kernel) -> None:
        assert self.pool is not None
        function, values = self.function, self.values
        signature, versions = self._device.add(kernel, values.storage, self._pipeline)
        self._kernels.append(versions)
        suits, stride = self._suits(versions[0]), versions[0].scratch_per_thread
        record = function.select(suits, _record(versions[0]), _record(versions[-1]))
        self.workspace = build.maximum(self.workspace, build.product([stride, *kernel.grid, *kernel.block]))
        _checked(function, "@find", record)
        shared, *threads = [function.convert("trunc", values.of(e), "i32") for e in (kernel.shared.size, *kernel.block)]
        if self._facts.upper(kernel.shared.size) > calls.SHARED_WITHOUT_ASKING:
            self._include(calls.ALLOW)
            _checked(function, "@allow", record, shared)
        handle = function.let("ptr", 0, f"load atomic ptr, {record} acquire, align 8")
        maps = self._maps(versions[0], suits)
        arguments = [self._free_scratch(), values.of(stride)]
        arguments += [self.scratch if b is FAULT_FLAG else values.storage[b].pointer for b in signature.shapes]
        for variable in signature.variables:
            value = values.of(variable)
            arguments.append(function.convert("zext", value, "i8") if variable.dtype is BOOL else value)
        grid = [values.of(extent) for extent in kernel.grid]
        counts = [values.of(build.ceil_divide(kernel.grid[axis], MOST_BLOCKS[axis])) for axis in signature.origins]
        with ExitStack() as pieces:
            for axis, count in zip(signature.origins, counts, strict=True):
                piece = pieces.enter_context(function.loop(integer(0), count, lambda: None))
                arguments.append(origin := function.binary("mul", piece, MOST_BLOCKS[axis]))
                rest = function.binary("sub", grid[axis], origin)
                grid[axis] = function.intrinsic("smin.i64", rest, rest, integer(MOST_BLOCKS[axis]))
            blocks = [function.convert("trunc", extent, "i32") for extent in grid]
            packed = self._pack(arguments, maps)
            _checked(function, "@cuLaunchKernel", handle, *blocks, *threads, shared, self.pool, packed, _NULL)

    def _pack(self, arguments: list[Value], maps: list[Value]) -> Value:
        """The driver takes a pointer to each argument."""
        function = self.function
        slots, pointers = function.stack("i64", len(arguments)), function.stack("ptr", len(arguments) + len(maps))
        for number, argument in enumerate(arguments):
            function.store(argument, slot := function.offset(slots, "i64", number), 8)
            function.store(slot, function.offset(pointers, "ptr", number), 8)
        for number, place in enumerate(maps, len(arguments)):
            function.store(place, function.offset(pointers, "ptr", number), 8)
        return pointers
