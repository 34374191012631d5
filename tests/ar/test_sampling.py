import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pipelines.engines.sampling import Sampler, seeded


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (20, 0.8), (999, 0.01)])
def test_each_row_draws_what_transformers_draws_for_it_alone(top_k, top_p):
    logits = torch.randn(64, 100, generator=seeded(0, "cpu")) * 2
    drawn = Sampler(0.7, top_k, top_p)(logits, [seeded(row, "cpu") for row in range(64)])
    for row, token in enumerate(drawn):
        scores = logits[row : row + 1]
        for warp in TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 100), TopPLogitsWarper(top_p):
            scores = warp(None, scores)
        assert token == torch.multinomial(scores.softmax(-1), 1, generator=seeded(row, "cpu"))


def test_temperature_zero_is_greedy():
    assert Sampler(0)(torch.tensor([[0.0, 2, 1], [3, 2, 1]]), []).tolist() == [1, 0]
