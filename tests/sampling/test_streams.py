from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats

from certens.sampling import streams
from certens.sampling.noise import kernel_works
from certens.sampling.rounds import Round, Segment
from certens.sampling.streams import Blocks, Stream, input_key

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU  # where Triton only interprets


def drawn(rows, size, stream, dtype=torch.float32):
    out = torch.empty(rows, size, dtype=dtype)
    Blocks((size,), CPU).fill([(out, stream, 0)])
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_two_streams_or_blocks_coincide_and_all_are_standard_normal(dtype):
    names = [(0, 0, True), (0, 0, False), (0, 1, False), (1, 0, False), (2**32, 0, False)]
    rows = [drawn(20_000, 4, Stream(input_key(seed, index), pilot), dtype) for seed, index, pilot in names]
    assert len(torch.cat(rows).unique(dim=0)) == 100_000
    assert (torch.cov(torch.cat(rows, 1).T) - torch.eye(20)).abs().max() < 0.04


def test_a_streams_rows_depend_neither_on_the_batches_nor_on_the_threads(monkeypatch):
    first, second = Stream(1, False), Stream(2, True)
    expected = torch.cat([drawn(300, 3000, first), drawn(45, 3000, second)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(streams, "_REPAYS_A_THREAD", 1)
    found = torch.empty_like(expected)
    with ThreadPoolExecutor(2) as threads:
        blocks = Blocks((3000,), CPU, threads)
        for start, stop in [(0, 7), (7, 9), (9, 150), (150, 290)]:
            blocks.fill([(found[start:stop], first, start)])
        blocks.fill([(found[290:300], first, 290), (found[300:], second, 0)])
    assert torch.equal(found, expected)


def test_the_tail_is_the_normals_own_far_past_the_end_of_torchs():
    values = np.tile(np.float32([4.6, -5.7, 4.4, 0]), 100_000)
    streams._redraw_tail(values, torch.Generator().manual_seed(0))
    upper, lower, *rest = values.reshape(-1, 4).T
    for tail in (upper, -lower):
        assert stats.kstest(tail, stats.truncnorm(4.5, np.inf).cdf).pvalue > 0.01
        assert tail.max() > 6.2
    assert np.array_equal(rest, [np.full(100_000, np.float32(4.4)), np.zeros(100_000)])


def test_a_stream_differs_from_torchs_normals_in_its_tail_alone(monkeypatch):
    found = drawn(1024, 4096, Stream(0, False))
    monkeypatch.setattr(streams, "_TAIL", 100)
    torchs = drawn(1024, 4096, Stream(0, False))
    assert torch.equal(found != torchs, torchs.abs() > 4.5)
    assert (found != torchs).sum() > 10


@pytest.fixture
def kernel():
    return pytest.importorskip("certens.sampling.noise_kernel", reason="needs Triton")


def test_the_hosts_philox_gives_the_published_answers(kernel):
    """The known answers that come with Random123 (Salmon et al. 2011)."""
    assert kernel.philox(0, 0, 0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    counter = 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344
    assert kernel.philox(0x299F31D0_A4093822, *counter) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_the_kernel_passes_its_check_and_a_wrong_one_does_not(kernel, monkeypatch):
    kernel.check(DEVICE)
    fill = kernel.fill
    monkeypatch.setattr(
        kernel, "fill", lambda samples, batch, sigma, *out: fill(samples, batch, 2 * sigma, *out)
    )
    assert not kernel_works.__wrapped__(DEVICE)


def test_the_kernels_numbers_are_independent_normals_and_uniforms(kernel):
    found = [
        kernel.on_the_host(Stream(key, pilot), np.arange(50_000), 5) for key in (0, 2**32) for pilot in (0, 1)
    ]
    columns = np.column_stack([each for noise, draws in found for each in (noise, stats.norm.ppf(draws))])
    assert min(stats.kstest(column, "norm").pvalue for column in columns.T) > 1e-4
    for power in (1, 2):
        assert np.abs(np.corrcoef(columns.T**power) - np.eye(24)).max() < 0.02


def test_a_round_gives_each_row_its_segment_and_its_sample():
    segments = [Segment(0, Stream(2**63 + 5, False), 10, 14), Segment(1, Stream(7, True), 0, 3)]
    samples = Round(torch.zeros(2, 1), segments, 3)
    rows = [
        (int(segment), batch.first + row + int(samples.shift[segment]))
        for batch in samples
        for row, segment in enumerate(batch.segment)
    ]
    assert rows == [(0, 10), (0, 11), (0, 12), (0, 13), (1, 0), (1, 1), (1, 2)]
    assert len(samples) == 3
