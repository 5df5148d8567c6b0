"""A DB-VAE epoch on ML-20M on a GPU, beside the same network in plain PyTorch: python benchmarks/gpu.py"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from splits import drop_validation, load_split
from timing import measure_seconds, save_rows
from torch import Tensor, nn
from torch.nn import functional

import dbvae_lib as dv


class DenseDBVAE(nn.Module):
    """DB-VAE with its default settings, on dense float32 rows."""

    def __init__(self, n_items: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, 600) for width in (n_items, 600, 600, 600, 600))
        self.norms = nn.ModuleList(nn.LayerNorm(600, eps=0.1) for _ in range(5))
        self.heads, self.decoder = nn.Linear(600, 400), nn.Linear(200, n_items)

    def forward(self, sets: Tensor) -> Tensor:
        """The loss, from X, X_p and X_m stacked."""
        x = sets[0]
        h, skip_sum = sets * functional.dropout(torch.ones_like(x)) / x.norm(dim=1, keepdim=True), 0
        for layer, norm in zip(self.layers, self.norms, strict=True):
            h = norm(functional.silu(layer(h) + skip_sum))
            skip_sum = skip_sum + h
        mean, log_variance = self.heads(h).chunk(2, dim=2)
        sigma = (0.5 * log_variance).exp()
        z_x, z_p, z_m = mean + torch.randn_like(mean[0]) * sigma
        log_p = (sets * self.decoder(torch.stack([z_x - z_p - z_m, z_p, z_m])).log_softmax(dim=2)).sum(dim=2)
        variance = (sigma[0] - sigma[1] - sigma[2]).square()
        kl = 0.5 * ((mean[0] - mean[1] - mean[2]).square() + variance - (variance + 0.01).log() - 1).sum(dim=1)
        return -(log_p[0] + 0.01 * (log_p[1] + log_p[2]) - 0.005 * x.sum(dim=1) * kl).mean()


def make_plain_epoch(split: dv.Split) -> Callable[[], object]:
    (n_users, n_items), sets = split.train.shape, [split.train, *dv.extract(split.train, split)]
    network, random = DenseDBVAE(n_items).cuda(), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.01, fused=True)

    def run_epoch() -> None:
        for users in np.array_split(random.permutation(n_users), -(-n_users // 500)):
            optimizer.zero_grad()
            network(torch.stack([torch.from_numpy(rows[users].toarray()).cuda() for rows in sets])).backward()
            optimizer.step()
        torch.cuda.synchronize()

    return run_epoch


class UserSubclass(dv.DBVAE):
    """A subclass outside the library, whose steps are not captured as a CUDA graph."""


split = drop_validation(load_split("ml-20m"))
epoch = make_plain_epoch(split)
epoch()  # to warm up
times = {"plain PyTorch, float32": measure_seconds(epoch)}
OURS: dict[str, Any] = {
    "ours, float32": dv.DBVAE(max_epochs=8, precision="float32"),
    "ours, bfloat16": dv.DBVAE(max_epochs=8),
    "ours, bfloat16, with no graph": UserSubclass(max_epochs=8),
}
for name, model in OURS.items():
    times[name] = model.fit(split, device="cuda", progress=False).curve["seconds"][1:].median()
plain = times["plain PyTorch, float32"]
save_rows(
    "gpu",
    [{"code": name, "epoch s": elapsed, "times as fast": plain / elapsed} for name, elapsed in times.items()],
    ["code"],
)
