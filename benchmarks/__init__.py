"""Speed and memory, as ratios to a peer in the same run. See docs/benchmarks.md."""
