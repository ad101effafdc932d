"""Writes the steps on one stage's loops, and keeps track of their order."""

from collections.abc import Sequence

from loopwright_tuner.draft import Draft


class Loops:
    def __init__(self, draft: Draft, name: str) -> None:
        self._draft, self.name = draft, name
        stage = draft.stage(name)
        self._order = [variable.label for variable in (*stage.axes, *stage.reduction_variables)]

    def step(self, text: str) -> None:
        self._draft.write(f"{self.name}.{text}")

    def split(self, loop: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        parts = self._draft.split(self.name, loop, factor, outer, inner)
        place = self._order.index(loop)
        self._order[place : place + 1] = parts
        return parts

    def arrange(self, loops: Sequence[str]) -> None:
        if [loop for loop in self._order if loop in loops] != list(loops):
            self.step(f"reorder({', '.join(loops)})")
            incoming = iter(loops)
            self._order = [next(incoming) if loop in loops else loop for loop in self._order]

    def fuse(self, loops: Sequence[str], wanted: str) -> str:
        fused, place = self._draft.fuse(self.name, loops, wanted), self._order.index(loops[0]) if loops else 0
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

    def cooperate(self, loops: Sequence[str], elements: int, threads: int, vector: int) -> None:
        """Has a block's threads fill a shared stage together. Their turns are unrolled, so that the loads overlap."""
        self.arrange(loops)
        element, turns = self.fuse(loops, "element"), -(-elements // (threads * vector))
        if turns > 1:
            turn, element = self.split(element, threads * vector, "turn", "share")
            self.unroll(turn, turns, most=16, run=4)
        self.step(f"cooperate({element}{f', vector={vector}' if vector > 1 else ''})")
