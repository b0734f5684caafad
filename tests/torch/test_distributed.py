import copy
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_support import assert_same, compiled


class Perceptron(torch.nn.Module):
    """Its weights fill two buckets, so Dynamo splits its graph."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 520), torch.nn.Linear(520, 520)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def _rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    ours = Perceptron()
    theirs = copy.deepcopy(ours)
    run = compiled(DistributedDataParallel(ours, bucket_cap_mb=1))
    for batches in torch.randn(2, 2, 6, 8):
        run(batches[rank]).square().mean().backward()
        theirs(batches).square().mean().backward()
        assert_same(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    dist.destroy_process_group()


def test_two_ranks_match_eager_and_share_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(cache := tmp_path / "cache"))
    torch.multiprocessing.start_processes(_rank, (tmp_path / "store",), 2, start_method="fork")
    assert any(cache.iterdir())
