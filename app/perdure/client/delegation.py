"""Deriving the clients' methods from service methods, with the same signatures and docstrings."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from types import FunctionType
from typing import Any, Concatenate

lazy from perdure.client.components import Components
lazy from perdure.client.facade import AsyncClient

type AsyncMethod[Owner, **P, T] = Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]]
type AsyncGeneratorMethod[Owner, **P, T] = Callable[Concatenate[Owner, P], AsyncGenerator[T]]


class ServiceDelegator[Service]:
    """Creates methods of AsyncClient that open the store and call the service that `select_service` returns."""

    def __init__(self, select_service: Callable[[Components], Service]) -> None:
        self._select_service = select_service

    def delegate[**P, T](self, method: AsyncMethod[Service, P, T]) -> AsyncMethod[AsyncClient, P, T]:
        @functools.wraps(method)
        async def call(client: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
            service = self._select_service(await client.get_components())
            return await method(service, *args, **kwargs)

        return call

    def delegate_generator[**P, T](
        self, method: AsyncGeneratorMethod[Service, P, T]
    ) -> AsyncGeneratorMethod[AsyncClient, P, T]:
        @functools.wraps(method)
        async def iterate(client: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T]:
            service = self._select_service(await client.get_components())
            async with aclosing(method(service, *args, **kwargs)) as items:
                async for item in items:
                    yield item

        return iterate


def set_method_names[Class: type](client_class: Class) -> Class:
    """Name each method of `client_class` after its attribute, so that `help` does not show the service's name."""
    for name, method in vars(client_class).items():
        if isinstance(method, FunctionType) and hasattr(method, "__wrapped__"):
            method.__name__ = name
            method.__qualname__ = f"{client_class.__qualname__}.{name}"
    return client_class
