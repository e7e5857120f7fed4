"""Starting, controlling and reading runs."""
