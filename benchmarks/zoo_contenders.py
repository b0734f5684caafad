"""Runs one of the zoo's architectures through torch.compile or an ONNX runtime, in a process."""

import ctypes
import gc
import hashlib
import os
import re
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import inference
import models
import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from processes import resident_bytes

import fusec
from fusec.recycling import release_idle_memory

DROPOUT = 1e-9
"""The rate of every dropout. Masks are drawn and applied as usual, but results can be compared."""
SAMPLES, PROFILED_STEPS = 20_000, 3
_FIELDS = "title", "target", "products", "reads", "writes", "nodes"


def _sample(x):
    x = np.asarray(x.float() if isinstance(x, torch.Tensor) else x).ravel()
    return x[:: max(x.size // SAMPLES, 1) | 1].copy()


class Network(torch.nn.Module):
    """A seeded model that takes its arguments in order, and gives its main result alone."""

    def __init__(self, architecture):
        super().__init__()
        torch.manual_seed(0)
        self.model = architecture.build()
        self.feeds = {name: make() for name, make in architecture.inputs.items()}
        for module in self.model.modules():
            for owner in filter(None, (module, getattr(module, "config", None))):
                for name, value in list(vars(owner).items()):
                    is_rate = "drop" in name or (name == "p" and "Drop" in type(owner).__name__)
                    if is_rate and isinstance(value, float) and value > 0:
                        setattr(owner, name, DROPOUT)
        self._gather_statistics()

    def _gather_statistics(self):
        """Gives batch norms the statistics of the input, so that activations keep their scale."""
        momenta = {x: x.momentum for x in self.modules() if hasattr(x, "running_mean")}
        for norm in momenta:
            norm.momentum = 1.0
        if momenta:
            with torch.no_grad():
                self.train()(*self.feeds.values())
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def forward(self, first, *rest):
        result = self.model(first, **dict(zip(list(self.feeds)[1:], rest, strict=True)))
        self.gives_logits = hasattr(result, "logits")
        return result if isinstance(result, torch.Tensor) else result[0]


class Contender:
    def first_step(self):
        """Returns the first step's time, and samples of the result and of each gradient."""
        started, spent = time.perf_counter(), time.process_time()
        result = self.step()
        times = time.perf_counter() - started, time.process_time() - spent
        return *times, {"result": _sample(result), **self.gradients()}

    def gradients(self):
        return {}

    def forget(self):
        gc.collect()

    def peak_memory(self):
        """Returns the memory that two steps add, from a start with no gradients or idle memory."""
        self.forget()
        release_idle_memory()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        baseline = resident_bytes()
        self.step()
        self.step()
        return resident_bytes("VmHWM") - baseline

    def time(self, budget):
        self.step()
        times = []
        while sum(times) < budget:
            started = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def kernels(self):
        """Returns the time and the floor of each kernel, and of each op left to torch."""
        with fusec.profile() as profile:
            for _ in range(PROFILED_STEPS):
                self.step()
        return [
            {
                **{field: getattr(x, field) for field in _FIELDS},
                "seconds": x.seconds / PROFILED_STEPS,
                "floor": x.floor / PROFILED_STEPS,
            }
            for x in profile.kernels
        ]


class TorchContender(Contender):
    def __init__(self, name, architecture, trains, precision, freezes, threads):
        torch.set_num_threads(threads)
        self.name, self.trains, self.network = name, trains, Network(architecture).eval()
        self.inputs = list(self.network.feeds.values())
        self.autocast = partial(torch.autocast, "cpu", enabled=precision == "autocast")
        run = self.network
        if trains:
            with torch.no_grad():
                result = self.network(*self.inputs)
            if self.network.gives_logits:
                self.inputs.append(torch.randint(result.shape[-1], result.shape[:-1]))
            else:
                self.inputs.append(torch.randn(result.shape))
            parameters = self.network.train().parameters()
            self.optimizer = torch.optim.SGD(parameters, 1e-4, 0.9, fused=True)
            run = self._loss
        if precision == "bf16":
            self.network.bfloat16()
            self.inputs = [x.bfloat16() if x.is_floating_point() else x for x in self.inputs]
        # Dynamo otherwise leaves recurrent layers to eager. Inductor would unroll them.
        torch._dynamo.config.allow_rnn = name in ("fusec", "aot_eager")
        settings = {"options": {"freezing": True}} if name == "frozen" else {"backend": name}
        if name == "fusec":
            settings["options"] = {"freeze": freezes}
        self.run = run if name == "eager" else torch.compile(run, **settings)

    def _loss(self, *inputs):
        *inputs, target = inputs
        result = self.network(*inputs)
        if target.is_floating_point():
            return F.mse_loss(result, target), result.detach()
        return F.cross_entropy(result.flatten(0, -2), target.flatten()), result.detach()

    def step(self):
        if not self.trains:
            with torch.no_grad(), self.autocast():
                return self.run(*self.inputs)
        self.optimizer.zero_grad()
        with self.autocast():
            loss, result = self.run(*self.inputs)
        loss.backward()
        self.optimizer.step()
        return result

    def gradients(self):
        parameters = self.network.named_parameters()
        return {name: _sample(x.grad) for name, x in parameters if x.grad is not None}

    def forget(self):
        self.network.zero_grad()
        super().forget()


class OnnxContender(Contender):
    def __init__(self, name, path, feeds, threads):
        self.name, self.path, self.feeds = name, path, feeds
        self.load, self.run = inference.LOADERS[name](threads), None

    def step(self):
        self.run = self.run or self.load(str(self.path))
        return self.run(self.feeds)[0]


class Exporter:
    name = "the exporter"

    def __init__(self, architecture):
        self.network = Network(architecture).eval()
        # The exporters print a whole graph when they fail.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def export(self, name):
        """Returns the ONNX file, its feeds, and a sample of eager's result.

        The file is kept in `FUSEC_MODELS_DIR`, under a hash of its layers and its inputs' shapes.
        """
        inputs = tuple(self.network.feeds.values())
        with torch.no_grad():
            expected = _sample(self.network(*inputs))
        layers = re.sub(r"0x[0-9a-f]+", "", repr(self.network)), [x.shape for x in inputs]
        key = hashlib.sha256(repr(layers).encode()).hexdigest()[:12]
        path = models.cache_folder() / "zoo" / f"{name}-{key}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            names, scratch = list(self.network.feeds), path.with_suffix(f".{os.getpid()}")
            write = partial(torch.onnx.export, self.network, inputs, scratch, input_names=names)
            with warnings.catch_warnings(action="ignore"):
                try:
                    write(dynamo=False, opset_version=20)
                    onnxruntime.InferenceSession(scratch)  # It writes some invalid models.
                except Exception:  # The newer exporter takes more models, but is slower.
                    write(dynamo=True, external_data=False, verbose=False)
            scratch.rename(path)
        feeds = {name: x.numpy() for name, x in self.network.feeds.items()}
        return path, feeds, {"result": expected}
