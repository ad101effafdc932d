"""Compiling, checking and timing candidates in processes that may crash or hang without harm.

`builders` drives several processes that each hold a `compiling.Compiler`; `runner` drives one that holds a
`bench.Bench`. Candidates never run where others are compiled, so a wild write cannot reach an artifact.

The bench checks and races kernels on a `device.Device`: `cpu`, or `gpu`. Only its process ever has a CUDA context.
"""
