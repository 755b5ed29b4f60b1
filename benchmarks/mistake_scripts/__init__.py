"""The users' scripts of `benchmarks.mistakes`, one module for each task, each with the mistakes made in it."""
