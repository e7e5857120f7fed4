"""Reading flow files, prompt files and `perdure.yaml` into definitions."""
