"""The runner of docs/small-runners.md, held against its own lists as requests come and go."""

import random
import re
from pathlib import Path

import pytest
import torch

PAGE = Path(__file__).parents[2] / "docs/small-runners.md"


@pytest.fixture
def page(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    page = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), page)
    return page


def test_a_request_that_lacks_a_block_gets_no_other_s_slot(page):
    batch = [page["Request"](1, 0, [0]), page["Request"](5, 4, [5])]
    assert page["prepare"](batch)[1].tolist() == [0, -1]
    assert page["table"].num_unmapped() == 1


def test_the_page_s_runner_gives_the_slots_and_tables_of_its_lists(page):
    batch, size, rng = page["batch"], page["BLOCK_SIZE"], random.Random(0)

    for _ in range(300):
        for request in batch:
            request.num_cached, request.num_tokens = request.num_tokens, request.num_tokens + 1
            if request.num_tokens > 60 or rng.random() < 0.05:
                page["free_blocks"] += request.blocks
                request.blocks = []
        batch = [request for request in batch if request.blocks]
        if len(batch) < page["MAX_REQUESTS"] and rng.random() < 0.3:
            batch.insert(rng.randint(0, len(batch)), page["Request"](rng.randint(1, 40)))
        page["allocate"](batch)

        block_table, slots = page["prepare"](batch)
        assert block_table.tolist() == [(request.blocks + [0] * 16)[:16] for request in batch]
        assert slots.dtype == torch.int32
        assert slots.tolist() == [
            request.blocks[position // size] * size + position % size
            for request in batch
            for position in range(request.num_cached, request.num_tokens)
        ]
