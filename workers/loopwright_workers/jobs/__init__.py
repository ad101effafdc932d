"""Taking jobs and publishing their results: the only part of the workers that knows the store.

- `here.tune_here` runs one job in the calling process.
- `worker.run_worker` takes jobs until it is told to stop.
- `fleet.local_workers` keeps workers running as child processes.
"""
