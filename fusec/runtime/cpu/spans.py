"""Finds, in native code, whether a span of memory that is written meets any other.

A span is two words: its start, and twice its end, plus 1 if it is written.
"""

from fusec.runtime.cpu.ir_builder import Code, Variable, Word, subroutine


def _sort(code: Code, spans: Word, count: Word) -> None:
    """Sorts by start, with Shell's method. `qsort` would slow a call that has few arguments."""
    gap = Variable(code, count)
    with code.while_(lambda: gap.get() > 1):
        gap.set((gap.get() // 3) | 1)
        with code.count(count, start=gap.get()) as i:
            start, end, at = spans[i * 2], spans[i * 2 + 1], Variable(code, i)

            def is_too_late() -> Word:
                earlier = at.get() - gap.get()
                return (earlier > -1) & (spans[earlier.at_least(0) * 2] > start)

            with code.while_(is_too_late):
                here, earlier = spans.at(at.get() * 2), spans.at((at.get() - gap.get()) * 2)
                here[0], here[1] = earlier[0], earlier[1]
                at.set(at.get() - gap.get())
            spans[at.get() * 2], spans[at.get() * 2 + 1] = start, end


@subroutine
def any_written_span_meets(code: Code, spans: Word, count: Word) -> Word:
    """Sorts the spans, and returns whether one that is written meets another."""
    _sort(code, spans, count)
    furthest, furthest_written = Variable(code, 0), Variable(code, 0)
    with code.count(count) as i:
        end, is_written = spans[i * 2 + 1] >> 1, spans[i * 2 + 1] & 1
        with code.when(spans[i * 2] < is_written.choose(furthest.get(), furthest_written.get())):
            code.return_(1)
        furthest.set(furthest.get().at_least(end))
        furthest_written.set(furthest_written.get().at_least(end * is_written))
    return code.word(0)
