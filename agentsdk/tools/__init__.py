"""Tools: their schemas, how a policy's calls are read, and how they are run."""
