"""A scripted model provider: the only stand-in in the tests, the demo and the benchmarks."""
