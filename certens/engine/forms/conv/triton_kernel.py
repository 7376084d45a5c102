"""The Triton kernel that takes a few images through a run of narrow convolutions without leaving the chip.

An image is `HEIGHT` rows of `ROW` numbers, channels last. A convolution is a matrix product whose rows are
*units*: `WIDTH` neighbouring numbers of the output, which are one pixel or two. A unit depends on one
contiguous window in each of `TAPS` rows of the input, and a window is read in `CHUNKS` chunks of 32 numbers.
`triton_stages.py` lays the weights out to match.

Only the weights go through shared memory. A thread loads 16 bytes from the cache and hands them straight to
the matrix unit, and stores its results likewise. That needs the rows and columns in the matrix unit's order,
so `_as_operand` and `_as_stored` rename them. They are correct on any GPU, and cost nothing on NVIDIA's.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["images", "first_layer", "last_layer"])
def convolve(
    even: tl.tensor,
    odd: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    images: tl.tensor,
    first_layer: tl.tensor,
    last_layer: tl.tensor,
    HEIGHT: tl.constexpr,
    ROW: tl.constexpr,
    STRIDE: tl.constexpr,
    UNITS: tl.constexpr,  # in a row of the output
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    LEAD: tl.constexpr,  # how far a window starts before its unit's own pixel
    RELU: tl.constexpr,
    GROUP: tl.constexpr,  # images for each program: few enough to stay in the cache
    TILE: tl.constexpr,  # units at a time
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,  # chunks on their way from the cache
) -> None:
    """An even layer reads `even` and writes `odd`. An odd layer reads `odd` and adds into `even`."""
    first_image = tl.program_id(0) * GROUP
    even += first_image.to(tl.int64) * (HEIGHT * ROW)
    odd += first_image.to(tl.int64) * (HEIGHT // STRIDE * UNITS * WIDTH)
    units = tl.minimum(images - first_image, GROUP) * (HEIGHT // STRIDE * UNITS)
    chunk, column = tl.arange(0, 32), tl.arange(0, WIDTH)[None, :]

    for layer in tl.range(first_layer, last_layer + 1, num_stages=1):
        adds = layer % 2 == 1
        source, target = tl.where(adds, odd, even), tl.where(adds, even, odd)
        bias = tl.load(biases + (layer - first_layer) * WIDTH + column)
        matrix = weights + (((layer - first_layer) * TAPS * CHUNKS * 32 + chunk[:, None]) * WIDTH + column)
        matrices = ()
        for j in tl.static_range(TAPS * CHUNKS):
            matrices += (tl.load(matrix + j * 32 * WIDTH),)  # type: ignore[assignment]

        for tile in tl.range(tl.cdiv(units, TILE), num_stages=1):
            piece = tl.arange(0, WIDTH // 32 * TILE)[:, None]  # of the output: 32 numbers of a unit
            place = target + ((tile * TILE + piece % TILE) * WIDTH + piece // TILE * 32 + chunk)
            wanted = tile * TILE + piece % TILE < units
            shortcut = tl.load(place, wanted & adds, 0.0)

            unit = tile * TILE + tl.arange(0, TILE)[:, None]
            row = unit // UNITS * STRIDE
            y, x = row % HEIGHT, unit % UNITS * (ROW // UNITS) - LEAD + chunk
            corner = source + (row * ROW + x)
            total = tl.broadcast_to(bias, TILE, WIDTH)
            windows = ()
            for j in tl.static_range(TAPS * CHUNKS + AHEAD):
                if j < TAPS * CHUNKS:
                    inside = unit < units  # and the edges that this chunk can cross
                    if j // CHUNKS < TAPS // 2:
                        inside &= y > 0
                    if j // CHUNKS - TAPS // 2 >= STRIDE:
                        inside &= y < HEIGHT - 1
                    if j % CHUNKS * 32 < LEAD:
                        inside &= x + j % CHUNKS * 32 >= 0
                    if j % CHUNKS * 32 + 32 > ROW // UNITS + LEAD:
                        inside &= x + j % CHUNKS * 32 < ROW
                    step = (j // CHUNKS - TAPS // 2) * ROW + j % CHUNKS * 32
                    windows += (tl.load(corner + step, inside, 0.0),)  # type: ignore[assignment]
                if j >= AHEAD:
                    total = tl.dot(_as_operand(windows[j - AHEAD], WARPS), matrices[j - AHEAD], total)

            total = _as_stored(total, WARPS) + shortcut
            if RELU:  # an overflow must reach the scores, where it is noticed
                total = tl.maximum(total, 0.0, tl.PropagateNan.ALL)
            tl.store(place, total, wanted)
        tl.debug_barrier()  # the next layer reads what other threads of this program have written


@triton.jit(do_not_specialize=["count"])
def normalise(
    images: tl.tensor,
    pixels: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    AREA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`count` images, channels first, to `images * scale + shift` with channels last and padded to four."""
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel, wanted = tl.arange(0, 4)[None, :], pixel < count * AREA
    place = images + ((pixel // AREA * CHANNELS + channel) * AREA + pixel % AREA)
    values = tl.load(place, wanted & (channel < CHANNELS), 0.0)
    values = values * tl.load(scale + channel) + tl.load(shift + channel)
    tl.store(pixels + (pixel * 4 + channel), values, wanted)


@triton.jit
def _as_operand(window: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = window.shape[0]
    window = window.reshape(TILE // 16 // WARPS, 2, WARPS, 8, 4, 4, 2)
    return window.permute(0, 2, 1, 3, 5, 4, 6).reshape(TILE, 32)


@triton.jit
def _as_stored(total: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = total.shape[0]
    PIECES: tl.constexpr = total.shape[1] // 32
    total = total.reshape(TILE // 16 // WARPS, WARPS, 2, 8, PIECES, 4, 4, 2)
    return total.permute(4, 0, 2, 1, 3, 6, 5, 7).reshape(PIECES * TILE, 32)
