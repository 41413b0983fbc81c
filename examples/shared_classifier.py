#!/usr/bin/env python3
"""Three views of a place share one classifier, as in cross-view geo-localisation, trained under amp O1.

A weight that is used more than once in a step is what crashes NVIDIA's last amp on current torch.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex import amp
from apex.optimizers import FusedSGD

VIEWS = ("satellite", "street", "drone")
PLACES, FEATURES, STEPS = 10, 32, 60


class ThreeViewNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            nn.Sequential(nn.Linear(FEATURES, 64), nn.LayerNorm(64), nn.ReLU()) for _ in VIEWS
        )
        self.classifier = nn.Linear(64, PLACES)

    def forward(self, views: Tensor) -> list[Tensor]:
        return [self.classifier(encoder(view)) for encoder, view in zip(self.encoders, views)]


def sample(appearances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Synthetic data: noisy sightings of random places, from every view."""
    places = torch.randint(PLACES, (count,), device=appearances.device)
    sightings = appearances[:, places]
    return sightings + 0.7 * torch.randn_like(sightings), places


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    appearances = torch.randn(len(VIEWS), PLACES, FEATURES, device=device)
    model = ThreeViewNet().to(device)
    optimizer = FusedSGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O1")

    for _ in range(STEPS):
        views, places = sample(appearances, 32)
        loss = sum(F.cross_entropy(logits, places) for logits in model(views))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    views, places = sample(appearances, 500)
    with torch.no_grad():
        outputs = model.eval()(views)
    print(f"logits are {outputs[0].dtype}")
    scores = [(logits.float().argmax(1) == places).float().mean() for logits in outputs]
    print("accuracy:", ", ".join(f"{view} {score:.0%}" for view, score in zip(VIEWS, scores)))


if __name__ == "__main__":
    main()
