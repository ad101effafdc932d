"""The compiler's expressions and statements, and the algebra on them."""

# First, because it and `build` import each other.
from loopwright_compiler.ir import expr as expr
