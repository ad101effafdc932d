"""Derives a GPU schedule from an operator's structure."""

from loopwright_runtime.cuda.target import GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.rewrites import inline_cheap_stages
from loopwright_tuner.structure import Graph


def write_gpu_schedule(draft: Draft, target: GpuTarget) -> None:
    inline_cheap_stages(draft)
    for name, profile in Graph(draft.stages, draft.pipeline).profiles.items():
        point = draft.new_loop(name, "point")
        draft.write(f"{point} = {name}.fuse({', '.join([axis.label for axis in profile.stage.axes])})")
        threads = draft.choose(name, "threads", [256, 128, 512, 64], 1.0)
        block, thread = draft.split(name, point, threads, "block", "thread")
        draft.write(f'{name}.bind({block}, "blockIdx.x")')
        draft.write(f'{name}.bind({thread}, "threadIdx.x")')
