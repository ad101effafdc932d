"""An NVIDIA GPU as a device, through PyCUDA. Only a trial process may import this package."""
