"""The pydantic models of a flow file, and the validation of their parts."""
