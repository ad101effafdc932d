"""What only a launch needs: threads, barriers, and the pipelines that fill shared memory."""
