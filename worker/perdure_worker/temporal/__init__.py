"""The Temporal client side: connecting, payload conversion and operations on workflows."""
