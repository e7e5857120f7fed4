"""JSON Schema: validation, inference, and the generated schema and reference of flow files."""
