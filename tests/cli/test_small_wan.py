import json

import torch

from benchmarks import small_wan

TINY = small_wan.Size(frames=2, pixels=16, layers=1, heads=1, videos=2, sampling_steps=5)


def test_scenes_move():
    videos = small_wan.scenes(2, TINY, torch.Generator().manual_seed(0))
    assert videos.shape == (2, 3, 2, 16, 16) and videos.abs().max() <= 1
    assert (videos[:, :, 0] - videos[:, :, 1]).abs().mean() > 0.05


def test_it_learns_and_reports_every_run():
    figures, picture = small_wan.run(TINY, 60, 0, torch.device("cpu"))
    json.dumps(figures, allow_nan=False)
    assert figures["training"]["losses"][-1] < 0.8 * figures["training"]["losses"][0]
    other_seed, stock, *ours = figures["runs"]
    assert other_seed["mean_psnr"] < 30 and stock["worst_psnr"] > 80
    assert [run["worst_psnr"] for run in ours] == [100] * 7  # So short a call is exact.
    assert picture.size == (2 * 2 * 16, 8 * 16)
