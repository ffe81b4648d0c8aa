"""On a flow with a known answer: from standard noise to a narrow Gaussian."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from meanvc_core.training.mean_flow import Draw, mean_flow_loss, mean_flow_target, sample

MEAN, DEVIATION = 2.0, 0.5


def spread(t):
    return ((1 - t) ** 2 * DEVIATION**2 + t**2).sqrt()


def true_mean_velocity(z, t, r):
    t, r = t[:, None, None], r[:, None, None]
    earlier = (1 - r) * MEAN + spread(r) / spread(t) * (z - (1 - t) * MEAN)
    return (z - earlier) / (t - r)


def test_the_true_field_is_its_own_target_and_a_wrong_one_is_not():
    z, t = torch.randn(64, 1, 1, dtype=torch.float64), 0.5 + torch.rand(64, dtype=torch.float64) / 2
    velocity = true_mean_velocity(z, t, t - 1e-7)
    assert_allclose(*mean_flow_target(true_mean_velocity, z, velocity, t, t - 0.4), atol=1e-5)
    wrong = mean_flow_target(
        lambda z, t, _: true_mean_velocity(z, t, t - 1e-3), z, velocity, t, t - 0.4
    )
    assert (wrong[0] - wrong[1]).abs().max() > 0.1


@pytest.mark.parametrize(("instant_share", "least", "most"), [(0.5, 0.35, 0.65), (1, 0, 0.3)])
def test_one_step_keeps_the_spread_only_by_mean_flows(instant_share, least, most):
    network = nn.Sequential(
        nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1)
    )
    adam = torch.optim.Adam(network.parameters(), 1e-2)
    falling = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.01, 600)

    def field(z, t, r):
        return network(torch.cat([z, t[:, None, None], r[:, None, None]], -1))

    for _ in range(600):
        clean = MEAN + DEVIATION * torch.randn(512, 1, 1)
        mean_flow_loss(field, clean, Draw.like(clean, instant_share))[0].backward()
        adam.step()
        adam.zero_grad()
        falling.step()
    with torch.no_grad():
        made = sample(field, torch.randn(4000, 1, 1), instant=instant_share == 1)
    assert made.mean() == pytest.approx(MEAN, abs=0.2)
    assert least <= made.std() <= most
