"""Running one flow for each row of a table."""
