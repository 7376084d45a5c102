"""3×3 convolutions by the minimal filtering of Lavin and Gray 2016, which needs a quarter of the products.

oneDNN's direct convolutions already run at a CPU's arithmetic limit, so only fewer products can beat them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from certens.engine.forms.conv.fused import Fused

_FEWEST_CHANNELS = 128  # with fewer, the transforms cost what the products save
_MOST_TILES = 64  # in one product, so that its operands stay in the cache
_POINTS = (0, 1, -1, 0.5, -2, 2)  # these keep the error near 1e-6. Larger tiles would need worse ones.


class Winograd(Fused):
    """A convolution and its bias, on tiles of 4×4 or 5×5 pixels, as three matrix products."""

    @staticmethod
    def suits(layer: nn.Conv2d, height: int, width: int) -> bool:
        geometry = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups
        wide = min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
        return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and wide and min(height, width) >= 4

    def __init__(
        self, layer: nn.Conv2d, input_shape: torch.Size, rectified: bool, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, input_shape, rectified, dtype)
        height, width = input_shape[2:]
        self.tile = min(4, 5, key=lambda m: (m + 2) ** 2 * math.ceil(height / m) * math.ceil(width / m))
        points = torch.tensor(_POINTS[: self.tile + 1], dtype=torch.float64)

        def values(terms: int) -> Tensor:
            """Takes a polynomial in two variables to its values at pairs of the points and infinity."""
            line = torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])
            return torch.kron(line, line)

        self.before = values(self.tile + 2).inverse().T.float().contiguous()
        self.after = values(self.tile).T.float().contiguous()
        self.spreads_taps = values(3).float()
        self.geometry = (0, 0), (1, 1), (1, 1), (self.tile + 2) ** 2
        self.at_once = 0  # tiles in one product. The first call, which is a full batch, settles it

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        m = self.tile
        padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % m, 1, 1 + -height % m))
        grid = padded.unfold(1, m + 2, m).unfold(2, m + 2, m).movedim(3, -1)
        windows = grid.reshape(-1, (m + 2) ** 2, grid.shape[-1])  # (tiles, pixels, channels)
        if not self.at_once:
            self._pack(len(windows))
        tiles = windows.new_empty(len(windows), m * m, len(self.weight))
        for some, out in zip(windows.split(self.at_once), tiles.split(self.at_once), strict=True):
            spread = torch.bmm(self.before.expand(len(some), -1, -1), some)
            torch.bmm(self.after.expand(len(some), -1, -1), self._products(spread), out=out)
        pixels = tiles.view(*grid.shape[:3], m, m, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return self.finish(pixels[:, :height, :width].contiguous().permute(0, 3, 1, 2), addend)

    def _pack(self, tiles: int) -> None:
        """The products at each point are one group of a 1×1 convolution.

        oneDNN runs that at the limit of processors where torch's batched product reaches half. It always gets
        the same number of tiles, as for another it may lay the weights out again, at 100 times the cost.
        """
        at_once = math.ceil(tiles / math.ceil(tiles / _MOST_TILES))
        channels, points = self.weight.shape[1], len(self.before)
        transformed = self.spreads_taps @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(
            transformed.view(-1, channels, 1, 1), *self.geometry, (1, points * channels, 1, at_once)
        )
        self.at_once = at_once

    def _products(self, spread: Tensor) -> Tensor:
        """From and to (tiles, points, channels), with the bias."""
        tiles, points, _ = spread.shape
        if tiles < self.at_once:
            spread = functional.pad(spread, (0, 0, 0, 0, 0, self.at_once - tiles))
        row = spread.view(1, 1, self.at_once, -1).permute(0, 3, 1, 2)
        row = torch.ops.mkldnn._convolution_pointwise.default(
            row, self.packed, None, *self.geometry, "none", [], ""
        )
        products = row.permute(0, 2, 3, 1).reshape(self.at_once, points, -1)[:tiles]
        if self.bias is not None:
            products[:, self.tile + 3] += self.bias  # the point (1, 1) adds to every pixel of the tile alike
        return products
