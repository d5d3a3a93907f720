import pytest
import torch

from fastuav.ops import box_pairs


@pytest.mark.parametrize("count", [0, 1, 300])
def test_every_touching_pair_comes_once_in_bounded_lots(count, monkeypatch):
    monkeypatch.setattr(box_pairs, "_PAIRS_AT_ONCE", 100)
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(-50, 500, (count, 2), generator=generator)
    boxes = torch.cat([corners, corners + torch.randint(0, 16, (count, 2), generator=generator) ** 2], 1).float()
    groups = torch.randint(0, 3, (count,), generator=generator)
    lots = list(box_pairs.touching_pairs(boxes, groups))
    found = sorted(sorted(pair) for lot in lots for pair in torch.stack(lot, 1).tolist())
    starts_in_time = (boxes[:, None, :2] <= boxes[:, 2:]).all(2)
    assert found == (starts_in_time & starts_in_time.T & (groups[:, None] == groups)).triu(1).nonzero().tolist()
    assert all(len(one) <= 100 for one, _ in lots)
