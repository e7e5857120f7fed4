"""The methods that the clients derive from their services."""

import inspect

import pytest

import perdure


@pytest.mark.parametrize("client_class", [perdure.AsyncClient, perdure.Client])
def test_client_methods_have_their_public_names(client_class):
    for name, method in inspect.getmembers(client_class, inspect.isfunction):
        assert method.__name__ == name
        assert method.__qualname__ == f"{client_class.__name__}.{name}"
