"""Schedules: steps as pure functions on an immutable value, and the text that names them."""
