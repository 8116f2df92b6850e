"""The benchmarks of attention alone, and of its row sites."""
