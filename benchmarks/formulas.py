"""Each operator as users of the libraries would write it. Where there are several good ways, all of them race."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as nn
from torch import Tensor

from benchmarks.timing import Call

Formula: TypeAlias = Callable[..., Any]
"""Takes the operator's inputs, in order."""


@dataclass(frozen=True)
class Graph:
    """ONNX nodes, as text, that compute `Out`. `weights` gives further initializers, from all the inputs."""

    nodes: str
    weights: Formula = lambda *inputs: {}


@dataclass(frozen=True)
class Formulas:
    """`plain` is run eagerly, compiled, and exported to ONNX. The keys of the other ways are notes for the table."""

    plain: Formula
    eager: Mapping[str, Formula] = field(default_factory=dict)
    prepared: Mapping[str, Callable[..., Call]] = field(default_factory=dict)
    """Eager ways that first do some untimed work on the constant inputs."""
    graphs: Mapping[str, Graph] = field(default_factory=dict)
    exports: bool = True
    """Whether PyTorch can write `plain` as an ONNX graph."""
    numpy: Formula | None = None
    to_ours: Formula = lambda result: result
    """Untimed, for a library that computes only something near to the operator."""
    slack: int = 0
    """How far an integer result may be from ours, since it was rounded from a float."""


def formulas(operator: str, sizes: Mapping[str, int]) -> Formulas:
    match operator:
        case "matmul":
            return Formulas(torch.matmul, numpy=np.matmul)
        case "matmul_f16":
            return Formulas(torch.matmul)
        case "matvec":
            return Formulas(lambda w, x: nn.linear(x[None], w)[0], eager={"mv": torch.mv}, numpy=np.matmul)
        case "dense_gelu" | "dense_gelu_f16":
            return Formulas(lambda x, w, b: nn.gelu(nn.linear(x, w, b)))
        case "matmul_int8":
            return _matmul_int8()
        case "conv_relu" | "conv_relu_f16":
            return Formulas(lambda x, f, b: nn.conv2d(x, f, b, padding=1).relu_())
        case "conv_strided":
            return Formulas(lambda x, f, b: nn.conv2d(x, f, b, stride=2, padding=1).relu_())
        case "conv_1x1":
            return _conv_1x1(sizes)
        case "depthwise":
            return Formulas(lambda x, f: nn.conv2d(x, f[:, None], padding=1, groups=sizes["C"]))
        case "max_pool":
            pool = partial(nn.max_pool2d, kernel_size=3, stride=2, padding=1)
            turned = {"channels last": lambda x: pool(x.contiguous(memory_format=torch.channels_last)).contiguous()}
            return Formulas(pool, eager=turned)
        case "adaptive_pool":
            return _adaptive_pool(sizes)
        case "softmax":
            return Formulas(lambda x: torch.softmax(x, -1), numpy=_softmax)
        case "layernorm":
            return Formulas(lambda x, g, b: nn.layer_norm(x, (sizes["N"],), g, b))
        case "rmsnorm":
            fused = Graph("Out = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(X, Residual, Gain)")
            return Formulas(
                lambda x, r, g: nn.rms_norm(x + r, (sizes["N"],), g, 1e-5), graphs={"fused": fused}, exports=False
            )
        case "attention" | "attention_f16":
            return Formulas(
                lambda q, k, v: nn.scaled_dot_product_attention(q[None], k[None], v[None])[0],
                graphs={"fused": Graph("Out = com.microsoft.MultiHeadAttention<num_heads = 1>(Q, K, V)")},
            )
        case "causal_attention_f16":
            return Formulas(
                lambda q, k, v: nn.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
            )
        case "rotary":
            positions = {"Positions": np.tile(np.arange(sizes["L"]), (sizes["B"], 1))}
            fused = Graph("Out = com.microsoft.RotaryEmbedding(X, Positions, Cos, Sin)", lambda *inputs: positions)
            return Formulas(_rotary, graphs={"fused": fused})
        case "embedding_bag":
            return Formulas(
                lambda table, ids: nn.embedding(ids, table).sum(1),
                eager={"embedding_bag": lambda table, ids: nn.embedding_bag(ids, table, mode="sum")},
                numpy=lambda table, ids: table.take(ids.T, 0).sum(0),
            )
        case "transpose":
            # PyTorch copies a matrix's transpose on one thread, and a tensor of rank 3 on all.
            batched = {"as a batch": lambda x: x[None].mT.contiguous()[0]}
            return Formulas(lambda x: x.T.contiguous(), eager=batched, numpy=lambda x: np.ascontiguousarray(x.T))
        case "norm":
            dot = {"dot": lambda x: torch.dot(x.view(-1), x.view(-1)).sqrt()}
            return Formulas(torch.linalg.vector_norm, eager=dot, numpy=np.linalg.norm)
        case "argmax":
            by_max = {"max": lambda a: a.max(0).indices.int()}
            return Formulas(lambda a: a.argmax(0).int(), eager=by_max, numpy=lambda a: a.argmax(0).astype(np.int32))
        case "resample":
            return _resample(sizes)
    raise KeyError(operator)


def _softmax(x: Any) -> Any:
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(-1, keepdims=True)
    return y


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _conv_1x1(sizes: Mapping[str, int]) -> Formulas:
    batch, shape = sizes["N"], [sizes[name] for name in "NKHW"]

    def as_matmul(x: Tensor, f: Tensor, b: Tensor) -> Tensor:
        return torch.baddbmm(b[:, None], f.expand(batch, -1, -1), x.flatten(2)).relu_().view(shape)

    def in_numpy(x: Any, f: Any, b: Any) -> Any:
        y = f @ x.reshape(batch, sizes["C"], -1)
        y += b[:, None]
        return np.maximum(y, 0, out=y).reshape(shape)

    return Formulas(
        lambda x, f, b: nn.conv2d(x, f[:, :, None, None], b).relu_(), eager={"matmul": as_matmul}, numpy=in_numpy
    )


def _adaptive_pool(sizes: Mapping[str, int]) -> Formulas:
    """PyTorch offers only the mean."""

    def windows(length: int, count: int) -> Any:
        starts = np.arange(count) * length
        return -(-(starts + length) // count) - starts // count

    areas = np.outer(windows(sizes["H"], sizes["OH"]), windows(sizes["W"], sizes["OW"])).astype(np.float32)
    return Formulas(
        lambda a: nn.adaptive_avg_pool2d(a, areas.shape), exports=False, to_ours=lambda means: means * areas
    )


def _matmul_int8() -> Formulas:
    """Without VNNI, the libraries' u8 x i8 kernels saturate at 16 bits and fail the check. The other ways are exact."""

    def requantise(sums: Tensor, scale: Tensor) -> Tensor:
        return (sums * scale).round_().add_(128).clamp_(0, 255).to(torch.uint8)

    def plain(x: Tensor, w: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return requantise(nn.linear(x.float(), w.float(), bias.float()), scale)

    def in_floats(x: Tensor, w: Tensor, bias: Tensor, scale: Tensor) -> Call:
        return partial(plain, x, w.float(), bias.float(), scale)

    def signed(x: Tensor, w: Tensor, bias: Tensor, scale: Tensor) -> Call:
        shifted = bias + 128 * w.sum(1, dtype=torch.int32)
        return lambda: requantise(torch._int_mm((x ^ 128).view(torch.int8), w.T).add_(shifted), scale)

    def quantised(x: Tensor, w: Tensor, bias: Tensor, scale: Tensor) -> Call:
        weights = torch._make_per_channel_quantized_tensor(w, scale.double(), torch.zeros_like(bias).long(), 0)
        packed = torch.ops.quantized.linear_prepack(weights, bias * scale)
        activations = torch._make_per_tensor_quantized_tensor(x, 1.0, 0)
        return lambda: torch.ops.quantized.linear(activations, packed, 1.0, 128).int_repr()

    def gemm(zero: Any) -> Graph:
        return Graph(
            "Out = com.microsoft.QGemm<transB = 1>(X, One, Zero, Shifted, Scale, Zeros, Bias, One, Middle)",
            lambda x, w, bias, scale: {
                "Shifted": (w.astype(np.int16) + zero).astype(zero.dtype),
                "Zeros": np.full(len(w), zero),
                "One": np.float32(1),
                "Zero": np.uint8(0),
                "Middle": np.uint8(128),
            },
        )

    return Formulas(
        plain,
        prepared={"in f32": in_floats, "i8 x i8": signed, "u8 x i8": quantised},
        graphs={"u8 x i8": gemm(np.int8(0)), "u8 x u8": gemm(np.uint8(128))},
        slack=1,
    )


def _resample(sizes: Mapping[str, int]) -> Formulas:
    def plain(image: Tensor) -> Tensor:
        def f0(y: Tensor, x: Tensor) -> Tensor:
            return image[y.clamp(0, image.shape[0] - 1), x.clamp(0, image.shape[1] - 1)]

        def f1(y: Tensor, x: Tensor) -> Tensor:
            return f0(y // 2 + 2, x // 2 + 2) + f0(y // 2 - 2, x // 2) + f0(y, x + 1) + f0(y - 1, x - 1)

        y = torch.arange(sizes["OH"], device=image.device)[:, None]
        x = torch.arange(sizes["OW"], device=image.device)[None, :]
        return f1(2 * y - 2, 2 * x) + f1(2 * y + 2, 2 * x + 1) + f1(y - 1, x - 1) + f1(y - 1, x - 2)

    return Formulas(plain)
