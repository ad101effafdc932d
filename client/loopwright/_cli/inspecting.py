"""`loopwright inspect`."""

import io
import json
import textwrap
import zipfile
from pathlib import Path
from typing import Any

from loopwright._cli import files, summary
from loopwright._cli.failures import printable
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.device import devices
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_runtime.errors import ArtifactError, DeviceError, TargetError
from loopwright_runtime.host import require_runnable
from loopwright_runtime.manifest import Manifest, Tensor
from loopwright_runtime.sizes import Size, SizeRange, size_to_json


def run(file: Path, *, as_json: bool) -> None:
    artifact = files.read_artifact(file)
    document = _document(artifact, file)
    print(json.dumps(document, indent=2) if as_json else printable(_text(artifact.manifest, document)))


def sizes_served(manifest: Manifest) -> dict[str, Size]:
    """The sizes that it leaves out may have any value."""
    return manifest.fixed_sizes | {name: SizeRange(*ends) for name, ends in manifest.size_ranges.items()}


def _document(artifact: Artifact, file: Path) -> dict[str, Any]:
    manifest, obstacle = artifact.manifest, _obstacle(artifact.manifest)
    return {
        "name": manifest.name,
        "operator": manifest.operator_id,
        "signature": _signature(manifest),
        "sizes": {name: size_to_json(size) for name, size in sizes_served(manifest).items()},
        "free_sizes": [size.name for size in manifest.free_sizes if size.name not in manifest.size_ranges],
        "constant": [tensor.name for tensor in manifest.inputs if tensor.constant],
        "numerics": manifest.numerics,
        "target": manifest.isa,
        "threads": manifest.threads,
        "runs_here": obstacle is None,
        "obstacle": obstacle,
        "artifact": artifact.sha256,
        "path": str(file.absolute()),
        "bytes": len(artifact.to_bytes()),
        "format_version": _format_version(artifact),
        "compiler_version": manifest.compiler_version,
        "source": artifact.operator,
        "schedule": artifact.schedule,
    }


def _format_version(artifact: Artifact) -> object:
    with zipfile.ZipFile(io.BytesIO(artifact.to_bytes())) as archive:
        return json.loads(archive.read("manifest.json"))["format_version"]


def _text(manifest: Manifest, document: dict[str, Any]) -> str:
    sizes = [f"{name}={size}" for name, size in sizes_served(manifest).items()]
    sizes += [f"any {name}" for name in document["free_sizes"]]
    machine = f"from a {manifest.launcher} host" if manifest.is_gpu else summary.count(manifest.threads, "thread")
    rows = {
        "sizes": ", ".join(sizes) or "none",
        "constant": ", ".join(document["constant"]) or "none",
        "numerics": manifest.numerics,
        "target": f"{manifest.isa}, {machine}",
        "runs here": "yes" if document["runs_here"] else f"no: {document['obstacle']}",
        "artifact": f"{document['artifact']} ({document['bytes']:,} bytes)",
        "versions": f"format {document['format_version']}, compiler {manifest.compiler_version}",
    }
    lines = [document["signature"], "", *(f"  {label:<11}{value}" for label, value in rows.items())]
    for title, text in (("Operator", document["source"]), ("Schedule", document["schedule"].strip() or "plain loops")):
        plain = text.lstrip("\ufeff").replace("\r\n", "\n").expandtabs(4).strip("\n")
        lines += ["", title, textwrap.indent(plain, "  ")]
    return "\n".join(lines)


def _signature(manifest: Manifest) -> str:
    types = {name: f"size = {value}" for name, value in sizes_served(manifest).items()}
    types |= {tensor.name: _type(tensor) for tensor in manifest.inputs}
    for scalar in manifest.scalars:
        types[scalar.name] = scalar.dtype.name + ("" if scalar.default is None else f" = {scalar.default}")
    parameters = ", ".join(f"{name}: {types.get(name, 'size')}" for name in manifest.parameters)
    results = ", ".join(map(_type, manifest.results))
    return f"{manifest.name}({parameters}) -> {f'({results})' if manifest.returns_tuple else results}"


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype.name}[{', '.join(map(str, tensor.shape)) or '()'}]"


def _obstacle(manifest: Manifest) -> str | None:
    """Why this machine cannot run the kernel, if so. Loading it would tell too, but it may not deserve that trust."""
    try:
        require_runnable(manifest)
        if not manifest.is_gpu:
            return None
        if manifest.isa not in ARCHITECTURES:
            return f"this release does not know {manifest.isa}; upgrade Loopwright"
        found = devices()
    except (ArtifactError, DeviceError, TargetError) as error:
        return str(error)
    needed, is_exact = ARCHITECTURES[manifest.isa].capability, manifest.architecture_specific
    if any(device.capability == needed if is_exact else device.capability >= needed for device in found):
        return None
    return f"it needs sm_{needed}{'' if is_exact else ' or later'}, and this machine has {', '.join(map(str, found))}"
