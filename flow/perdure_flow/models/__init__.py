"""The configuration of models and providers, and the selection of the models that a node calls."""
