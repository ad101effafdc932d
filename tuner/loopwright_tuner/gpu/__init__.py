"""The rules and the hardware model for GPUs."""
