"""The bar that progress=True draws on stderr."""

import sys

WIDTH = 40


class Bar:
    """Counts bytes towards a total. On a terminal it is redrawn; elsewhere it is printed once."""

    def __init__(self, shown: bool, total: int) -> None:
        self._shown = shown
        self._total = total
        self._earlier = 0
        self._done = 0

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            self._draw("\n")

    def update(self, done: int) -> None:
        """DONE bytes of the present step have arrived."""
        self._done = self._earlier + done
        if self._shown and sys.stderr.isatty():
            self._draw("")

    def finish_step(self, size: int) -> None:
        self._earlier += size
        self.update(0)

    def _draw(self, end: str) -> None:
        part = min(self._done / self._total, 1) if self._total else 1
        start = "\r" if sys.stderr.isatty() else ""
        cells = "#" * int(part * WIDTH)
        line = f"{start}[{cells:{WIDTH}}] {part:4.0%} of {self._total / 2**20:,.1f} MiB"
        print(line, end=end, file=sys.stderr, flush=True)
