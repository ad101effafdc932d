"""The artifacts that a kernel runs, and their loaded programs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

from loopwright_runtime.arguments import MAX_SIZE
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.manifest import Manifest, Tensor

Loader: TypeAlias = Callable[[Artifact], Any]
"""Gives a `Program`, or for a GPU a `GpuProgram`."""
Sizes: TypeAlias = tuple[tuple[str, int], ...]
"""Every size of a call, fixed ones too, sorted by name."""
Extent: TypeAlias = int | tuple[int, int]
"""A size, or both ends of a range."""
Specialist: TypeAlias = tuple[Artifact, Mapping[str, Extent]]
"""An artifact, and the sizes that it is wanted for. It may cover more."""

_EVERY_VALUE: Final = (0, MAX_SIZE)


class Code:
    """An artifact's program, loaded at first need and shared by a kernel and those bound from it."""

    def __init__(self, artifact: Artifact, loader: Loader) -> None:
        self.artifact = artifact
        self.loader = loader
        self._program: Any = None

    def program(self) -> Any:
        if self._program is None:
            self._program = self.loader(self.artifact)
        return self._program

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.artifact, self.loader)


@dataclass(frozen=True, slots=True)
class Repertoire:
    """A call runs the first special code that is wanted for its sizes, or else the general code."""

    manifest: Manifest
    """The name, signature and sizes that callers see. No swap changes them, and the general code covers them."""
    general: Code
    special: tuple[tuple[Code, Manifest], ...] = ()
    """Each with its manifest narrowed to the sizes that it is wanted for."""

    def __iter__(self) -> Iterator[Code]:
        return iter(dict.fromkeys((*(code for code, _ in self.special), self.general)))

    def code_for(self, sizes: Mapping[str, int]) -> Code:
        return next((code for code, wanted in self.special if covers(wanted, sizes)), self.general)

    def succeeded_by(self, general: Artifact, specialists: Iterable[Specialist]) -> "Repertoire":
        """With all its code loaded. Raises `ArtifactError` for an artifact that cannot take this one's calls."""
        known, manifest = {code.artifact.sha256: code for code in self}, self.manifest
        code = self._loaded(general, known)
        unbounded = {size.name: _EVERY_VALUE for size in manifest.free_sizes}
        _require_cover(general.manifest, {**unbounded, **manifest.size_ranges, **manifest.fixed_sizes})
        special = ((self._loaded(each, known), narrowed(each.manifest, sizes)) for each, sizes in specialists)
        return Repertoire(manifest, code, tuple(special))

    def _loaded(self, artifact: Artifact, known: dict[str, Code]) -> Code:
        if _interface(artifact.manifest) != _interface(self.manifest):
            raise ArtifactError(
                f"the artifact {artifact.sha256} cannot replace the kernel {self.manifest.name!r}: its operator, its"
                " constant inputs or its kind of device differs"
            )
        code = known.setdefault(artifact.sha256, Code(artifact, self.general.loader))
        code.program()
        return code


def narrowed(manifest: Manifest, sizes: Mapping[str, Extent]) -> Manifest:
    """As if the kernel had been built for these sizes alone. Raises `ArtifactError` unless it covers them."""
    _require_cover(manifest, sizes)
    ends = {name: _ends(extent) for name, extent in sizes.items()}
    fixed = {name: low for name, (low, high) in ends.items() if low == high}

    def settled(tensor: Tensor) -> Tensor:
        return replace(tensor, shape=tuple(fixed.get(str(dimension), dimension) for dimension in tensor.shape))

    return replace(
        manifest,
        inputs=tuple(map(settled, manifest.inputs)),
        results=tuple(map(settled, manifest.results)),
        fixed_sizes=manifest.fixed_sizes | fixed,
        free_sizes=tuple(size for size in manifest.free_sizes if size.name not in fixed),
        size_ranges={name: pair for name, pair in (manifest.size_ranges | ends).items() if name not in fixed},
    )


def covers(manifest: Manifest, sizes: Mapping[str, Extent]) -> bool:
    served = {size.name: _EVERY_VALUE for size in manifest.free_sizes} | manifest.size_ranges
    served |= {name: _ends(value) for name, value in manifest.fixed_sizes.items()}
    return all(
        name in served and served[name][0] <= end <= served[name][1] for name in sizes for end in _ends(sizes[name])
    )


def _require_cover(manifest: Manifest, sizes: Mapping[str, Extent]) -> None:
    for name, extent in sizes.items():
        if not covers(manifest, {name: extent}):
            low, high = _ends(extent)
            wanted = f"every {name}" if extent == _EVERY_VALUE else f"{name}={low}" + f"..{high}" * (low != high)
            raise ArtifactError(f"this artifact of {manifest.name!r} does not serve {wanted}")


def _ends(extent: Extent) -> tuple[int, int]:
    return (extent, extent) if isinstance(extent, int) else extent


def _interface(manifest: Manifest) -> object:
    """What must be equal for one artifact to take the slots of another."""
    tensors = (*manifest.inputs, *manifest.results)
    return (
        (manifest.operator_id, manifest.is_gpu, manifest.parameters, manifest.returns_tuple),
        [(tensor.dtype, len(tensor.shape), tensor.constant) for tensor in tensors],
        [(scalar.name, scalar.dtype) for scalar in manifest.scalars],
    )
