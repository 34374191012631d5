"""The training loop that the demo's three networks share."""

from collections.abc import Callable

import torch
from tqdm import trange


def _orthogonalised(update: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz step. `torch.optim.Muon` takes no convolutions and needs fast bfloat16."""
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    # This scale gives the update AdamW's usual size, so that one learning rate serves both.
    return (x.T if tall else x).reshape(update.shape) * 0.2 * max(matrix.shape) ** 0.5


def fit(
    model: torch.nn.Module,
    batch_loss: Callable[[], torch.Tensor],
    steps: int,
    peak_rate: float,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """Minimise `batch_loss` with Muon on the weight matrices and AdamW on the rest."""
    momenta = {p: torch.zeros_like(p) for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16}
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in momenta], betas=(0.9, 0.99))
    progress = trange(steps, desc=type(model).__name__, mininterval=10)
    for step in progress:
        rate = peak_rate * min((step + 1) / 40, 1, (1 - step / steps) / 0.7)
        adam.param_groups[0]["lr"] = rate
        model.zero_grad()
        loss = batch_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                assert weight.grad is not None
                momentum.lerp_(weight.grad, 0.1)
                weight.mul_(1 - 0.02 * rate).sub_(
                    _orthogonalised(weight.grad.lerp(momentum, 0.9)), alpha=rate
                )
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
        if after_step:
            after_step(step + 1)
