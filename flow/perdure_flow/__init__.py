"""Flow definitions: node types, loading, templates, validation and compilation to a plan."""
