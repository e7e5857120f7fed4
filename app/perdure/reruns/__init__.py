"""Starting runs that reuse the results of an earlier run."""
