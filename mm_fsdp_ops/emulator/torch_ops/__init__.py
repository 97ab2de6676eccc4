"""torch's own operators on the CPU, as they behave on Ascend."""
