"""The sizes that the model draws, one per `<img_ratio_i>` token. Sizes are (width, height)."""

# The Instruct checkpoints add these as indices 33 to 36, whatever the base size.
_EXTRA = ((768, 1024), (720, 1280), (1024, 768), (1280, 720))


class Buckets:
    def __init__(self, base: int, count: int) -> None:
        step = base // 16
        tall = [(max(base - k * step, base // 2), base + k * step) for k in range(17)]
        wide = [(height, width) for width, height in tall[:0:-1]]
        self.base = base
        self.sizes = (*wide, *tall, *_EXTRA)[:count]

    def index(self, size: tuple[int, int]) -> int:
        """The bucket whose height/width is nearest."""
        ratio = size[1] / size[0]
        return min(range(len(self.sizes)), key=lambda i: abs(self.sizes[i][1] / self.sizes[i][0] - ratio))

    def snap(self, size: tuple[int, int]) -> tuple[int, int]:
        return self.sizes[self.index(size)]
