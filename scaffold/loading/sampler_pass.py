"""Reads one pass over a sampler in chunks, so that a pass of any length takes the same memory."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from scaffold.errors import Mistake
from scaffold.state.objects import global_rngs, rng_state, set_rng_state
from scaffold.state.rngs import RngSet


class SamplerPass:
    """Gives the chunks of one pass by their number, and keeps only the latest.

    A sampler may draw random numbers while it is iterated. It gets those that it would get if nothing ran between two
    chunks, so its items do not depend on when they are read.
    """

    def __init__(
        self,
        begin: Callable[[], Iterator[Any]],
        convert: Callable[[list[Any]], Any],
        chunk_length: int,
        rngs: RngSet,
        seed_key: tuple[int | str, ...],
    ) -> None:
        self.begin = begin  # returns a new iterator over the pass
        self.convert = convert  # checks a chunk's items, and returns them in the form to keep
        self.chunk_length = chunk_length
        self.rngs = rngs
        self.seed_key = seed_key
        self.length: int | None = None  # the number of items, once the end has been seen
        self._restart()

    def chunk(self, number: int) -> Any:
        """Return a chunk, counted from 0. It is empty if the pass ends before it."""
        if number < self._number:
            self._restart()
        while self._number < number:
            if self.length is not None and (self._number + 1) * self.chunk_length >= self.length:
                return self.convert([])
            self._read_next_chunk(keep=self._number + 1 == number)
        return self._chunk

    def count(self) -> int:
        """Return the number of items, for which the rest of the pass may have to be read."""
        while self.length is None:
            self._read_next_chunk(keep=True)
        return self.length

    def _restart(self) -> None:
        self.rngs.reseed(*self.seed_key)
        self._items = self.begin()
        self._number = -1
        self._ahead: list[Any] = []  # the next chunk's first item, which shows that the pass goes on
        self._rng_states: list[tuple[Any, Any]] = []
        self._read_next_chunk(keep=True)

    def _read_next_chunk(self, keep: bool) -> None:
        self._number += 1
        if self._number:
            self.rngs.reseed(*self.seed_key, self._number)  # This is for a GPU's RNG, whose state is not kept.
        for rng, state in self._rng_states:
            set_rng_state(rng, state)
        items = self._ahead + list(islice(self._items, self.chunk_length - len(self._ahead)))
        self._ahead = list(islice(self._items, 1))
        if self._ahead:
            rngs = [*global_rngs(), *(rng for _, rng in self.rngs.held)]
            self._rng_states = [(rng, rng_state(rng)) for rng in rngs]
        else:
            self.length = self._number * self.chunk_length + len(items)
        if keep or not self._ahead:
            self._chunk = self.convert(items)


def one_pass(sampler: Any, max_items: int, name: str) -> Iterator[Any]:
    """Return the sampler's items. Raise if it can be iterated only once, or when it exceeds `max_items`."""
    if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
        raise Mistake(f"{name} is a {type(sampler).__name__}; it must give a new pass each time it is iterated.")
    items = iter(sampler)

    def check_end() -> Iterator[Any]:
        if list(islice(items, 1)):
            raise Mistake(f"{name} does not end within {max_items} items; make it stop after one epoch.")
        yield from ()

    return chain(islice(items, max_items), check_end())
