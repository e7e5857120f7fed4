"""Writing the Python files of a flow."""


def write_files(directory, sources_by_path):
    """Write each source under `directory`. None deletes the file."""
    for relative_path, source in sources_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if source is None:
            path.unlink()
        else:
            path.write_text(source)
