"""The runtimes that run a graph on a CPU."""
