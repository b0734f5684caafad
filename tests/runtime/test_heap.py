"""The memory of large results."""

import ctypes
import itertools
import mmap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusec import heap

PAGE = mmap.PAGESIZE


def take(pages, size):
    taken, memory, offset = pages.take(size)
    return taken, ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(0, 9), max_size=2)), max_size=30)
)
def test_live_ranges_keep_their_contents(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heap, "SMALLEST_SEGMENT", 32 * PAGE)
        pages, live = heap.Heap(), []
        for mark, (count, dropped) in enumerate(steps, 1):
            taken, address = take(pages, count * PAGE)
            ctypes.memset(address, mark, count * PAGE)
            live.append((taken, address, bytes([mark]) * (count * PAGE)))
            pages.returned.extend(live.pop(at)[0] for at in dropped if at < len(live))
            if mark % 2 == 0:
                pages.sweep()
            assert all(ctypes.string_at(at, len(data)) == data for _, at, data in live)


def test_small_ranges_are_joined_for_a_large_one():
    for order in itertools.permutations(range(3)):
        pages = heap.Heap()
        ranges, addresses = zip(*(take(pages, PAGE) for _ in range(4)), strict=True)
        pages.returned.extend(ranges[at] for at in order)
        assert take(pages, 3 * PAGE)[1] == addresses[0]


def test_idle_pages_go_back_to_the_system_at_the_second_sweep():
    pages = heap.Heap()
    (old, recent, _), addresses = zip(*(take(pages, PAGE) for _ in range(3)), strict=True)
    ctypes.memset(addresses[0], 1, 3 * PAGE)
    for returned in old, recent:
        pages.returned.append(returned)
        pages.sweep()
    assert [ctypes.string_at(at, 1) for at in addresses] == [b"\0", b"\1", b"\1"]


def test_too_large_a_result_is_a_memory_error():
    with pytest.raises(MemoryError):
        heap.Heap().take(1 << 47)
