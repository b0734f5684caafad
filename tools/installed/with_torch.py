"""The `torch` extra on its own. Only the entry point leads torch to fusec."""

import torch

norm, x = torch.nn.LayerNorm(64), torch.randn(8, 64, requires_grad=True)
results = [each(x).sin() for each in (norm, torch.compile(norm, backend="fusec"))]
torch.testing.assert_close(*results)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
