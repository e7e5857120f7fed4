"""The built-in file tools, and the workspace that confines them."""
