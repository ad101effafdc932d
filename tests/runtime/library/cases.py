"""Odd sizes for each ready operator, and what PyTorch gives there. A formula takes the inputs in order."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")
functional = torch.nn.functional
attend = functional.scaled_dot_product_attention

DENSE = {"M": 7, "K": 19, "N": 13}
ROWS = {"M": 5, "N": 37}
IMAGES = {"N": 2, "C": 6, "H": 7, "W": 11}
FILTERS = IMAGES | {"K": 9, "KH": 3, "KW": 2}
HEADS = {"B": 2, "H": 3, "L": 5, "S": 11, "D": 7}


def dense(activation):
    return DENSE, lambda *inputs: activation(functional.linear(*inputs))


def with_options(function, shapes, **options):
    return shapes | options, partial(function, **options)


def layer_norm(x, gain, bias):
    return functional.layer_norm(x, gain.shape, gain, bias)


CASES = [
    ("dense", DENSE, functional.linear),
    ("dense_no_bias", DENSE, functional.linear),
    ("dense_relu", *dense(functional.relu)),
    ("dense_gelu", *dense(functional.gelu)),
    ("dense_gelu_tanh", *dense(partial(functional.gelu, approximate="tanh"))),
    ("dense_silu", *dense(functional.silu)),
    ("dense_sigmoid", *dense(torch.sigmoid)),
    ("dense_tanh", *dense(torch.tanh)),
    ("matmul", DENSE, torch.mm),
    ("batched_matmul", DENSE | {"batch": 3}, torch.bmm),
    ("conv1d", *with_options(functional.conv1d, {"N": 2, "C": 3, "L": 19, "K": 5, "KL": 4})),
    (
        "conv1d",
        *with_options(
            functional.conv1d, {"N": 2, "C": 6, "L": 23, "K": 9, "KL": 3}, stride=2, padding=3, dilation=2, groups=3
        ),
    ),
    ("conv2d", *with_options(functional.conv2d, FILTERS)),
    ("conv2d", *with_options(functional.conv2d, FILTERS, stride=2, padding=3, dilation=2, groups=3)),
    ("conv2d", *with_options(functional.conv2d, FILTERS | {"K": 6}, padding=1, groups=6)),
    (
        "conv2d_relu",
        FILTERS | {"stride": 3, "padding": 1, "dilation": 2, "groups": 3},
        lambda *inputs: functional.conv2d(*inputs, 3, 1, 2, 3).relu(),
    ),
    (
        "conv2d_per_axis",
        FILTERS | {"stride_h": 2, "stride_w": 3, "padding_h": 2, "padding_w": 1, "dilation_w": 4, "groups": 3},
        partial(functional.conv2d, stride=(2, 3), padding=(2, 1), dilation=(1, 4), groups=3),
    ),
    ("max_pool2d", *with_options(functional.max_pool2d, IMAGES, kernel_size=2)),
    ("max_pool2d", *with_options(functional.max_pool2d, IMAGES, kernel_size=3, stride=2, padding=1)),
    ("avg_pool2d", *with_options(functional.avg_pool2d, IMAGES, kernel_size=3)),
    ("avg_pool2d", *with_options(functional.avg_pool2d, IMAGES, kernel_size=3, stride=2, padding=1)),
    ("adaptive_avg_pool2d", IMAGES | {"OH": 3, "OW": 13}, partial(functional.adaptive_avg_pool2d, output_size=(3, 13))),
    ("global_avg_pool2d", IMAGES, lambda x: x.mean((2, 3))),
    ("layer_norm", ROWS, layer_norm),
    ("add_layer_norm", ROWS, lambda x, residual, gain, bias: layer_norm(x + residual, gain, bias)),
    ("rms_norm", ROWS, lambda x, gain: functional.rms_norm(x, gain.shape, gain)),
    ("batch_norm", IMAGES, functional.batch_norm),
    ("group_norm", IMAGES | {"groups": 2}, lambda x, gain, bias: functional.group_norm(x, 2, gain, bias)),
    ("softmax", ROWS, partial(torch.softmax, dim=1)),
    ("log_softmax", ROWS, partial(torch.log_softmax, dim=1)),
    ("attention", HEADS, attend),
    ("causal_attention", HEADS, partial(attend, is_causal=True)),
    ("causal_attention", HEADS | {"L": 13}, partial(attend, is_causal=True)),
    ("masked_attention", HEADS, lambda q, k, v, mask: attend(q, k, v, mask[:, None])),
    ("padded_attention", HEADS, lambda q, k, v, mask: attend(q, k, v, mask[:, None, None])),
    ("embedding", {"M": 13, "V": 7, "D": 19}, functional.embedding),
]
