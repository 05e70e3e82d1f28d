"""Training benchmarks on real gloo processes: `loss`, `link` and `sharding`."""
