"""What every other folder builds on: errors, logging, settings, devices, patching and the kernel registry."""
