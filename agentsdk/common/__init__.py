"""Seeds, threads, the log, registries and size limits, for every other folder."""
