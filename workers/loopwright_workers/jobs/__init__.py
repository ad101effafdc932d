"""Taking jobs and publishing their results: the only part of the workers that knows the store.

- `here.tune_here` runs one job in the calling process.
- `worker.run_worker` takes jobs until it is told to stop. Each is a `stint`, which ends or gives way by `slices`.
- `errand.run_errand` takes one job by its id, as a stint that gives way to none.
- `fleet.local_workers` keeps workers running as child processes.

All of them run a job as an `attempt`.
"""
