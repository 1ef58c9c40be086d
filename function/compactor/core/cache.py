"""The one kind of cache that we keep: bounded, least recently used out first, safe across threads."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Cached = TypeVar("Cached")


class BoundedCache(Generic[Cached]):
    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: OrderedDict[Hashable, tuple[Cached, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Cached | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, value: Cached, weight: int = 1) -> None:
        with self._lock:
            if key in self._items:
                self._room += self._items.pop(key)[1]
            self._items[key] = (value, weight)
            self._room -= weight
            while self._room < 0:
                self._room += self._items.popitem(last=False)[1][1]
