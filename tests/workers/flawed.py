"""A compiler whose kernels for a range are wrong at just a few sizes."""

from dataclasses import dataclass, replace

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator

SOURCE = """
def rows(X: f32[M, 12], W: f32[12]) -> f32[M]:
    Y[i] = sum(X[i, k] * W[k] for k in range(12))
    return Y
"""


@dataclass(frozen=True)
class Compiler:
    """With `marker` in its schedule, a kernel's last element is off wherever `condition` holds."""

    condition: str
    marker: str = ""

    def __call__(self, problem, schedule, target):
        if self.marker not in schedule:
            return compile_kernel(problem, schedule, target)
        source = SOURCE.replace("W[k] for", f"(W[k] + (1.0 if i == M - 1 and {self.condition} else 0.0)) for")
        flawed = specialize(parse_operator(source), problem.given_sizes, problem.constant)
        artifact = compile_kernel(flawed, schedule, target)
        return replace(artifact, operator=SOURCE, manifest=replace(artifact.manifest, operator_id=problem.operator.id))


def ignoring_numerics(problem, schedule, target):
    return compile_kernel(specialize(problem.operator, problem.given_sizes, problem.constant), schedule, target)
