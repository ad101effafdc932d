"""From a lowered program to PTX, and to the host code that launches it."""
