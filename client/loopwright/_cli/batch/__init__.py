"""`loopwright submit`, `jobs`, `watch` and `cancel`.

A manifest is read into `rows`, by `sheets` or `documents`, and those are expanded to `orders`. A `venue`, which is the
service or this machine, turns them into jobs. `following` waits for those, and `collecting` saves their kernels.
"""
