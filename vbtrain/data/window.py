"""Hold the items of a stream that the current step needs, and pass over the others."""

from typing import Any

from vbtrain.data.reader import PrefetchingReader, StreamReader

_DISCARDED_AT_ONCE = 64


class Window:
    """Gives access to a stream's items by their index. They stay until they are released, as a step may be retried."""

    def __init__(self, reader: StreamReader | PrefetchingReader) -> None:
        self.reader = reader
        self.items: dict[int, Any] = {}
        self.next_index = 0  # of the item that the reader gives next
        self._has_ended = False

    def release_before(self, index: int) -> None:
        self.items = {each: item for each, item in self.items.items() if each >= index}

    def hold(self, indices: range) -> int:
        """Read these items into `items`, and return how many of them the stream has."""
        if any(index not in self.items for index in range(indices.start, min(indices.stop, self.next_index))):
            self._rewind()
        self.pass_over(range(indices.start))
        first = self.next_index
        self.items.update(enumerate(self._take(indices.stop - first), first))
        return self._count_existing(indices)

    def pass_over(self, indices: range) -> int:
        """Read to the end of these items without keeping them, and return how many of them the stream has."""
        while self._take(min(_DISCARDED_AT_ONCE, indices.stop - self.next_index)):
            pass
        return self._count_existing(indices)

    def jump_to(self, index: int) -> None:
        """Go to an item, or back to it, as fast as the reader can. The stream is known to have those before it."""
        if index < self.next_index:
            self._rewind()
        self.reader.skip(index - self.next_index)
        self.next_index = index

    def _take(self, count: int) -> list[Any]:
        if count <= 0 or self._has_ended:
            return []
        items = self.reader.take(count)
        self.next_index += len(items)
        self._has_ended = len(items) < count
        return items

    def _count_existing(self, indices: range) -> int:
        return len(range(indices.start, min(indices.stop, self.next_index)))

    def _rewind(self) -> None:
        self.reader.rewind()
        self.next_index = 0
        self._has_ended = False
