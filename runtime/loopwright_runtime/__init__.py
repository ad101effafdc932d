"""The artifact format, and how to load an artifact and call it."""
