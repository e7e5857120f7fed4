"""One repository class per aggregate. Each is an attribute of `Store`."""
