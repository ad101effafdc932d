"""`lw.Client`. A start from a warm cache has no time for httpx or the compiler, so both are imported at first need."""
