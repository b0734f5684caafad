"""Measures cases on a GPU. They compile side by side, on every core, and are timed one by one."""

from collections import defaultdict, deque
from functools import cache
from multiprocessing.connection import wait

from contenders import Contender


class Worker:
    """Plays one contender after another."""

    name = "a worker"

    def prepare(self, name, *case):
        self.name, self.contender = name, Contender(name, "cuda")
        results = self.contender.prepare(*case)[-1]
        _start_profiler()
        return results

    def measure(self, budget):
        contender, figures = self.contender, {}
        if self.name != "reference":
            figures = {"seconds": contender.time(budget), "kernels": kernel_times(contender.call)}
        if self.name == "fusec":
            figures["floor"] = contender.floor()
        return figures


@cache
def _start_profiler():
    """Pays for the profiler's first use while the other workers can still run."""
    kernel_times(tuple)


def kernel_times(call, calls=4):
    """Returns the name and seconds of each piece of work that a call queues, in order."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        getattr(call, "wait", torch.cuda.synchronize)()
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    events.sort(key=lambda each: each.time_range.start)
    return [(each.name, each.device_time / 1e6) for each in events[-(len(events) // calls) :]]


def measure_all(workers, cases, budget, is_late):
    """Yields each case and its contenders' figures. `cases` maps a case to those contenders.

    A contender that fails has its error in place of figures.
    """
    waiting = deque((name, case) for case, names in cases.items() for name in names)
    idle, busy, found = list(workers), {}, defaultdict(dict)
    while True:
        while idle and waiting and not is_late():
            worker, (name, case) = idle.pop(), waiting.popleft()
            worker.send("prepare", name, *case)
            busy[worker.connection] = worker, name, case
        if not busy:
            return
        ready = wait(list(busy))
        for worker, *_ in busy.values():
            worker.pause()
        for worker, name, case in map(busy.pop, ready):
            try:
                found[case][name] = {"results": worker.receive()} | worker.ask("measure", budget)
            except (RuntimeError, EOFError) as error:
                found[case][name] = error
            if not isinstance(found[case][name], EOFError):
                idle.append(worker)
            if len(found[case]) == len(cases[case]):
                yield case, found.pop(case)
        for worker, *_ in busy.values():
            worker.resume()
