"""Sources that are huge, deeply nested or built to blow up, each with words from the limit that should refuse it.

`python -m tests.service.blowups` times their refusal by a real server, and the requests that it answers meanwhile.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from statistics import median
from tempfile import TemporaryDirectory

from tests.client.support import serving

TIME = "processor time"


def operator(*lines, parameters="A: f32[N]"):
    return f"def f({parameters}) -> f32[N]:\n" + "".join(f" {line}\n" for line in (*lines, "return Y"))


def joined(glue, pattern, count):
    return glue.join(pattern.format(n=number, m=number + 2) for number in range(count))


_TRIANGLE = " ".join(f"for v{n + 1} in range(v{n} // 2, min(v{n} + v{n // 2}, N))" for n in range(29))

BLOWUPS = {
    "huge": (operator("Y[i] = A[i]", "#" * (8 << 20)), "64 KiB"),
    "parentheses": (operator("Y[i] = " + "(" * 30_000 + "1" + ")" * 30_000), "nested"),
    "signs": (operator("Y[i] = " + "-" * 60_000 + "1"), "nested"),
    "tower": (operator("Y[i] = A[i] * 9**9**9"), "64 bits"),
    "shift": (operator("Y[i] = A[i] * (1 << 10**12)"), "64 bits"),
    "braces": (operator("Y[i] = f'" + "{i}" * 15_000 + "'"), "braces"),
    "stages": (operator(joined("\n ", "T{n}[i] = A[i]", 300), "Y[i] = A[i]"), "limit of 256"),
    "vast input": (operator("Y[i] = B[i, i]", parameters="A: f32[N], B: f32[10**6, 10**6]"), "16 GiB"),
    "vast stage": (operator("T[i, j] = A[i] * j", "Y[i] = sum(T[i, k] for k in range(10**9))"), "in one stage"),
    "endless sum": (operator("Y[i] = sum(A[i] * k for k in range(10**12))"), "operations"),
    "doubling reads": (
        operator("T0[i] = i", *(f"T{n + 1}[i] = min(T{n}[2*i], T{n}[3*i])" for n in range(40)), "Y[i] = A[T40[i]]"),
        "2**48",
    ),
    "squaring reads": (
        operator("T0[i] = i", *(f"T{n + 1}[i] = T{n}[i * i] + A[0]" for n in range(99)), "Y[i] = T99[i]"),
        "64 bits",
    ),
    "vast bound": (
        operator("Y[i] = A[i + 1] if " + joined("*", "max(i * 2**62, {m})", 30) + " + (i ^ -N) < N else 0"),
        "64 bits",
    ),
    "sizes": (operator("Y[i] = A[i]", parameters="A: f32[N], " + joined(",", "S{n}: size = 1", 999)), "parameters"),
    "dependent loops": (operator(f"Y[i] = sum(A[v29] for v0 in range(i) {_TRIANGLE})"), TIME),
    "conditions": (operator("Y[i] = " + joined("", "A[i + {n}] if i % {m} == 1 else ", 900) + "0"), TIME),
    "choices in an index": (operator("Y[i] = A[" + joined("+", "(i if i % {m} == 0 else {n})", 900) + "]"), TIME),
    "reducers": (
        operator("Y[i] = " + joined("+", "reduce(lambda a,b:a+b+{n}*a*b,0,(A[k] for k in range(N)))", 900)),
        TIME,
    ),
}


def blowup(name):
    return {"source": BLOWUPS[name][0], "sizes": {"N": 1000}}


def post_while_listing(http, name):
    """The answer to a blowup, and those to the other requests that were made in the meantime."""
    with ThreadPoolExecutor(1) as sender:
        refusal, others = sender.submit(http.post, "/v1/jobs", json=blowup(name)), []
        while not (refusal.done() and others):
            others.append(http.get("/v1/jobs"))
            time.sleep(0.01)
    return refusal.result(), others


def main():
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["LOOPWRIGHT_DATABASE_URL"] = f"sqlite:///{folder}/store.db"
        with serving("--workers", "0") as (_, http):
            for name in BLOWUPS:
                refusal, others = post_while_listing(http, name)
                waits = [each.elapsed.total_seconds() * 1000 for each in others]
                print(
                    f"{name:20} {refusal.status_code} in {refusal.elapsed.total_seconds():.2f} s;"
                    f" {len(waits)} other requests, median {median(waits):.0f} ms, worst {max(waits):.0f} ms"
                )


if __name__ == "__main__":
    main()
