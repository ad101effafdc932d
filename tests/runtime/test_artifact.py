import hashlib
import io
import json
import math
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from loopwright_runtime import artifact as artifact_module
from loopwright_runtime.artifact import MAX_BYTES, Artifact
from loopwright_runtime.dtypes import BOOL, F32, I64
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.host import runnable_instruction_sets
from loopwright_runtime.kernel import Kernel, load
from loopwright_runtime.manifest import Scalar
from loopwright_runtime.target import X86_64_V3
from tests.runtime.handwritten import compile_ir, scale, scale_artifact, scale_inputs


def members():
    with zipfile.ZipFile(io.BytesIO(scale_artifact().to_bytes())) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repacked(changes, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in (members() | changes).items():
            if content is not None:
                archive.writestr(name, content)
    return buffer.getvalue()


def with_fields(*, sealed=True, **fields):
    document = json.loads(members()["manifest.json"]) | fields
    if sealed:
        document["checksum"] = artifact_module._checksum(document)
    return repacked({"manifest.json": json.dumps(document)})


def with_manifest(**fields):
    return replace(scale_artifact(), manifest=replace(scale_artifact().manifest, **fields))


def test_an_artifact_is_reproducible_and_named_by_its_hash():
    artifact = scale_artifact()
    data = artifact.to_bytes()
    assert Artifact.from_bytes(data) == artifact
    assert replace(Artifact.from_bytes(data)).to_bytes() == data
    assert artifact.sha256 == hashlib.sha256(data).hexdigest()
    assert list(members()) == ["manifest.json", "kernel.o", "kernel.h", "operator.op", "kernel.schedule"]
    assert {entry.date_time for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()} == {(1980, 1, 1, 0, 0, 0)}


@pytest.mark.parametrize(("dtype", "default"), [(F32, -math.inf), (F32, math.nan), (I64, 2**63 - 1), (BOOL, True)])
def test_defaults_survive_as_strict_json(dtype, default):
    data = with_manifest(scalars=(Scalar("alpha", dtype, default),)).to_bytes()
    json.loads(zipfile.ZipFile(io.BytesIO(data)).read("manifest.json"), parse_constant=pytest.fail)
    assert repr(Artifact.from_bytes(data).manifest.scalars[0].default) == repr(default)


def test_unknown_fields_are_ignored_and_kept():
    data = with_fields(added_later="fixed")
    artifact = Artifact.from_bytes(data)
    assert artifact.manifest == scale_artifact().manifest
    assert artifact.to_bytes() == data


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "not a Loopwright artifact"),
        (lambda: b"def matmul(): ...", "not a Loopwright artifact"),
        (lambda: repacked({"manifest.json": None}), "no manifest.json"),
        (lambda: repacked({"manifest.json": "[" * 100_000}), "malformed"),
        (lambda: repacked({"manifest.json": "[]"}), "no format version"),
        (lambda: repacked({"kernel.o": b"other"}), "altered: 'kernel.o' does not match"),
        (lambda: repacked({"kernel.h": None}), "altered: 'kernel.h' is missing"),
        (lambda: repacked({"extra": b""}), "altered: 'extra'"),
        (lambda: repacked({}, zipfile.ZIP_DEFLATED), "must not be compressed"),
        (lambda: with_fields(sealed=False, threads=9), "altered: manifest.json"),
        (lambda: with_fields(sealed=False, format_version=2), "format version 2.*upgrade"),
        (lambda: with_fields(inputs=[1]), "malformed.*'inputs'"),
        (lambda: with_fields(symbol="a; b"), "not a C identifier"),
        (lambda: b"PK" + bytes(MAX_BYTES), "limit of 64 MiB"),
        (lambda: repacked({"kernel.o": bytes(MAX_BYTES)}, zipfile.ZIP_DEFLATED), "limit of 64 MiB"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(make, cause):
    with pytest.raises(ArtifactError, match=cause):
        Artifact.from_bytes(make())


def test_no_truncation_or_changed_byte_gives_another_kernel():
    artifact = scale_artifact()
    data = artifact.to_bytes()
    for length in range(2, len(data), 97):
        with pytest.raises(ArtifactError, match="truncated"):
            Artifact.from_bytes(data[:length])
    refused = 0
    for place in (*range(0, len(data), 13), *range(len(data) - 400, len(data))):
        damaged = bytearray(data)
        damaged[place] ^= 0xFF
        try:
            assert Artifact.from_bytes(bytes(damaged)) == artifact  # A date, say, in the archive's own records.
        except ArtifactError:
            refused += 1
    assert refused > len(data) // 13


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "kernel.lwk"
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"kernel\.lwk"):
        patch.setattr(os, "fsync", full_disk)
        scale_artifact().save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("kernel.lwk", b"old")]
    scale_artifact().save(path)
    assert Artifact.load(path) == scale_artifact()


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link.lwk").symlink_to("real.lwk")
    scale_artifact().save(tmp_path / "link.lwk")
    assert (tmp_path / "link.lwk").is_symlink()
    assert Artifact.load(tmp_path / "real.lwk") == scale_artifact()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"features": ("teleport",)}, "lacks teleport"),
        ({"isa": "cpu:x86-64-v3" if os.uname().machine == "aarch64" else "cpu:aarch64"}, "this machine is"),
        ({"isa": "cpu:riscv"}, "does not know"),
    ],
)
def test_a_kernel_for_another_machine_saves_but_does_not_run(fields, cause, tmp_path):
    kernel = Kernel(with_manifest(**fields))
    kernel.save(tmp_path / "other.lwk")
    with pytest.raises(ArtifactError, match=cause):
        kernel(*scale_inputs())
    with pytest.raises(ArtifactError, match=cause):
        load(Artifact.load(tmp_path / "other.lwk"))


@pytest.mark.parametrize("code", [lambda: b"not an object", lambda: compile_ir("define void @other() { ret void }")])
def test_code_that_does_not_link_is_an_error(code):
    with pytest.raises(ArtifactError, match="does not link"):
        load(replace(scale_artifact(), object_code=code()))


def test_a_file_of_the_first_format_still_opens_and_runs():
    path = Path(__file__).with_name("scale-format-1.lwk")
    artifact = Artifact.load(path)
    assert artifact.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert artifact.manifest.parameters == ("X", "W", "Ids", "alpha")
    if X86_64_V3 in runnable_instruction_sets():
        assert (load(artifact)(*scale_inputs(), alpha=2) == scale(*scale_inputs(), alpha=2)).all()
