"""HTTP infrastructure that model calls, attachment downloads and tools share."""
