"""Programs that are larger than their device: the parts that the host holds, each an ordinary program for the CPU."""
