"""`set_rows`, for a scheduler that keeps each request's blocks in a list."""

import numpy as np
import pytest
import torch

from slotmap import BlockTable
from tests.block_table.model import simple_tables


def test_the_table_becomes_the_lists_and_later_rows_are_emptied(device):
    table = BlockTable(4, 3, 3, 8, device=device)
    for rows, expected in [
        ([[7, 2], [], [5, 6, 1]], [[7, 2, 0], [0, 0, 0], [5, 6, 1]]),
        ([[7, 3, 4], range(2)], [[7, 3, 4], [0, 1, 0], [0, 0, 0]]),
        ((np.array([7]), torch.tensor([9, 1])), [[7, 0, 0], [9, 1, 0], [0, 0, 0]]),
        ([], [[0, 0, 0]] * 3),
    ]:
        table.set_rows(rows)
        table.commit_block_table()
        assert table.block_table.gpu.tolist() == expected
        assert table.num_blocks_per_row.tolist() == [*map(len, rows)] + [0] * (3 - len(rows))


def test_a_row_is_uploaded_from_its_first_difference(device):
    """A write that the table cannot see shows where no upload reached."""
    table = BlockTable(4, 4, 4, 8, device=device)
    table.set_rows([[1, 2], [3, 4], [5, 6, 7], [8, 9]])
    table.commit_block_table()
    table.block_table.gpu.data.fill_(-9)
    table.set_rows([[1, 2], [3, 4, 10], [5, 11], [8]])
    table.commit_block_table()
    assert table.block_table.gpu.tolist() == [
        [-9, -9, -9, -9],
        [-9, -9, 10, -9],
        [-9, 11, 0, -9],
        [-9, 0, -9, -9],
    ]


def test_lists_that_the_scheduler_changes_in_place_are_read_anew(device):
    table, rows = BlockTable(8, 1, 2, 8, device=device, kernel_block_size=4), [[3]]
    table.set_rows(rows)
    rows[0][:] = [5, 3]
    table.set_rows(rows)
    table.commit_block_table()
    assert table.block_table.gpu.tolist() == [[10, 11, 6, 7]]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([[[9], [9]]] * 5, ValueError, "at most max_num_reqs = 4 entries, got 5"),
        ([[[9], [9]], [[9], [9, -1]]], ValueError, "got -1 at index 1 for row 1 of group 1"),
        ([[[9], [9]], [[9], [9] * 33]], ValueError, "row 1 of group 1, whose capacity is 32"),
        ([[[9], [9]], [[9]]], ValueError, "an entry for each of 2 groups, got 1"),
        ([[[9], [9]], [[9], [9.0]]], TypeError, "each id in rows must be an integer, got float"),
        ([[[9], [9]], None], TypeError, "each of rows must be a list or tuple"),
        (iter([]), TypeError, "rows must be a list or tuple with an entry for each row"),
    ],
)
def test_a_bad_row_changes_no_row(rows, error, message):
    tables = simple_tables("cpu", (4, 4))
    tables.set_rows([[[1], [2]], [[3], [4]], [[5], [6]]])
    with pytest.raises(error, match=f"set_rows: .*{message}"):
        tables.set_rows(rows)
    tables.commit_block_table()
    assert [t[:, 0].tolist() for t in tables.get_device_tensor(4)] == [[1, 3, 5, 0], [2, 4, 6, 0]]
