"""The pool beside PyTorch. Each script has its own process, since the order of imports and forks is the subject."""

from importlib.util import find_spec

import pytest

from tests.runtime.test_pool import needs_two_cores, run_script

pytestmark = [needs_two_cores, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

HELPERS = """
    import ctypes, sys

    def in_child(action):
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            action()
            sys.stdout.flush()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def helper():
        "Whose thread takes the second slot."
        from tests.runtime.test_pool import on_a_worker
        inputs = scale_inputs(200, 300)
        assert (kernel(*inputs) == scale(*inputs)).all()
        in_team = getattr(ctypes.CDLL(None), "omp_get_thread_num", int)
        print("theirs" if on_a_worker(in_team) else "ours")

    def in_thread(action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()
"""


def test_kernels_move_to_pytorchs_threads_whenever_it_comes():
    script = """
    from concurrent.futures import ThreadPoolExecutor
    from tests.runtime.test_pool import on_pool

    kernel = load(scale_artifact())
    helper()
    assert "torch" not in sys.modules
    import torch
    torch.set_num_threads(2)
    helper()
    in_thread(helper)
    in_child(lambda: (helper(), torch.ones(1 << 20).exp()))
    helper()

    def each_slot_once(slots):
        seen = []
        on_pool(lambda slot: seen.append((slot, threading.get_ident())), slots)
        assert sorted(slot for slot, _ in seen) == list(range(slots))
        return len({thread for _, thread in seen})
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(each_slot_once, [0, 1, 2, 3, 50] * 8))

    tiny, sums = 1e-30, []
    ctypes.CDLL("libm.so.6").fesetround({"x86_64": 0x800, "aarch64": 0x400000}[os.uname().machine])
    on_pool(lambda _: sums.append(1 + tiny), 2)
    ctypes.CDLL("libm.so.6").fesetround(0)
    assert min(sums) > 1 and (torch.ones(1 << 20) + tiny == 1).all()

    for threads in (3, 1):
        torch.set_num_threads(threads)
        in_child(lambda: print(torch.get_num_threads()))
        assert torch.get_num_threads() == threads
        in_thread(lambda: print(each_slot_once(5)))
    """
    assert run_script(HELPERS + script, LOOPWRIGHT_THREADS="2") == ["ours", *["theirs"] * 4, *"3211"]


def test_a_child_that_is_first_to_load_a_kernel_does_not_wait_for_a_lost_team():
    script = """
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    assert "loopwright_runtime.openmp" not in sys.modules

    def serve():
        global kernel
        kernel = load(scale_artifact())
        helper()
        in_thread(helper)
        in_child(helper)
    in_child(serve)
    """
    assert run_script(HELPERS + script) == ["ours", "theirs", "ours"]
