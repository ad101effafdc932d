"""Writes the steps on one stage's loops, and keeps track of their order."""

from collections.abc import Sequence
from typing import Final

from loopwright_tuner.draft import Draft

_THREADS_OF_A_COPY: Final = 256


class Loops:
    """If it `is_applied`, steps take effect in the draft at once, for later ones that make stages from the loops."""

    def __init__(self, draft: Draft, name: str, *, is_applied: bool = False) -> None:
        self._draft, self.name = draft, name
        self._write = draft.apply if is_applied else draft.write
        self._order = [loop.label for loop in draft.schedule.plans[name].loops]

    def step(self, text: str) -> None:
        self._write(f"{self.name}.{text}")

    def split(self, loop: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        parts = self._draft.new_loop(self.name, outer), self._draft.new_loop(self.name, inner)
        self._write(f"{parts[0]}, {parts[1]} = {self.name}.split({loop}, {factor})")
        place = self._order.index(loop)
        self._order[place : place + 1] = parts
        return parts

    def arrange(self, loops: Sequence[str]) -> None:
        if [loop for loop in self._order if loop in loops] != list(loops):
            self.step(f"reorder({', '.join(loops)})")
            incoming = iter(loops)
            self._order = [next(incoming) if loop in loops else loop for loop in self._order]

    def fuse(self, loops: Sequence[str], wanted: str) -> str:
        """One loop for any number of adjacent ones. For none, it is a new outermost loop of one step."""
        if len(loops) == 1:
            return loops[0]
        fused, place = self._draft.new_loop(self.name, wanted), self._order.index(loops[0]) if loops else 0
        self._write(f"{fused} = {self.name}.fuse({', '.join(loops)})")
        self._order[place : place + len(loops)] = [fused]
        return fused

    def bind(self, loop: str, index: str) -> None:
        self.step(f'bind({loop}, "{index}")')

    def unroll(self, loop: str, steps: float, most: int, run: int = 1) -> None:
        """Unrolls a loop of at most `most` steps whole, and a longer one in runs."""
        if steps <= most:
            self.step(f"unroll({loop})")
        elif run > 1:
            self.step(f"unroll({self.split(loop, run, f'{loop}_run', f'{loop}_step')[1]})")

    def spread(self, loops: Sequence[str], run: str, vector: int, between: Sequence[str] = ()) -> None:
        """Makes a launch with a thread for each step of `loops`, which goes through `between` and then `run`."""
        self.arrange([*loops, *between, run])
        block, thread = self.split(self.fuse(loops, "element"), _THREADS_OF_A_COPY, "block", "thread")
        self.bind(block, "blockIdx.x")
        self.bind(thread, "threadIdx.x")
        self.step(f"vectorize({run}, {vector})")

    def cooperate(self, loops: Sequence[str], elements: int, threads: int, vector: int) -> None:
        """Has a block's threads fill a shared stage together. Their turns are unrolled, so that the loads overlap."""
        self.arrange(loops)
        element, turns = self.fuse(loops, "element"), -(-elements // (threads * vector))
        if turns > 1:
            turn, element = self.split(element, threads * vector, "turn", "share")
            self.unroll(turn, turns, most=16, run=4)
        self.step(f"cooperate({element}{f', vector={vector}' if vector > 1 else ''})")
