"""The manifest of ResNet-18's convolutions."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from tests.client.support import ROOT


def submit(*flags):
    result = CliRunner().invoke(app, ["submit", str(ROOT / "examples/resnet18.toml"), "--json", *flags])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def convolutions():
    """The network's, in order, as channels in and out, the image's side, the filter's side, stride and padding."""
    yield 3, 64, 224, 7, 2, 3
    channels, side = 64, 56
    for width in 64, 128, 256, 512:
        for _ in range(2):
            stride = width // channels
            yield channels, width, side, 3, stride, 1
            if stride > 1:
                yield channels, width, side, 1, stride, 0
            channels, side = width, side // stride
            yield width, width, side, 3, 1, 1


def test_it_lists_each_convolution_once():
    layers = list(convolutions())
    assert len(layers) == 20
    assert [{"stride": 1, "padding": 0} | job["sizes"] for job in submit("--dry-run")["jobs"]] == [
        {"N": 1, "C": c, "K": k, "H": side, "W": side, "KH": reach, "KW": reach, "stride": stride, "padding": padding}
        for c, k, side, reach, stride, padding in dict.fromkeys(layers)
    ]


def test_its_kernels_agree_with_pytorch(pytestconfig, tmp_path, monkeypatch):
    if not pytestconfig.getoption("real_model"):
        pytest.skip('model-sized: run `make test TESTS="tests/examples --real-model"`')
    import torch

    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path))
    document = submit("--local", "--budget", "2s", "--out", str(tmp_path / "kernels"))
    assert len(document["jobs"]) == 11
    random = np.random.default_rng(0)
    with lw.Client(lock=document["lock"]) as client:
        for job in document["jobs"]:
            size = {"stride": 1, "padding": 0} | job["sizes"]
            shapes = [[size[name] for name in names.split()] for names in ("N C H W", "K C KH KW", "K")]
            # Small integers, so that every order of summing gives the same bits.
            x, f, bias = (random.integers(-4, 5, shape).astype(np.float32) for shape in shapes)
            tensors = (torch.from_numpy(array).double() for array in (x, f, bias))
            expected = torch.conv2d(*tensors, size["stride"], size["padding"]).numpy()
            np.testing.assert_array_equal(lw.load(job["path"])(x, f, bias), expected)
            layer = client.kernel("lib:conv2d", job["sizes"], constant=job["constant"]).bind(F=f, Bias=bias)
            np.testing.assert_array_equal(layer(x), expected)
