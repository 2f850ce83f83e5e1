"""The largest value of a schedule, found without visiting every position.

Most pieces are monotonic, so the peak is at the end of one. A product or sum of a rising and a
falling curve can peak anywhere inside, and a branch-and-bound search over `bounds` finds that.
"""

import heapq

from lrsched.ir.bounds import bounds
from lrsched.ir.terms import Pieces, python_curve
from lrsched.numeric.limits import LAST_POSITION

# Only a rising curve combined with a falling one needs splits. Where the two nearly cancel over
# a long stretch, the search stops here, with the best value it met.
_MAX_SPLITS = 20_000


def peak(pieces: Pieces, until: int = LAST_POSITION) -> float:
    """Branch and bound: keep halving the span that could hold the highest value."""
    curve = python_curve(pieces)
    spans = [(first, last) for first, last, _ in pieces.spans(0, until)]
    best: float = max(curve(k) for span in spans for k in span)
    queue = [(-bounds(pieces, *span)[1], *span) for span in spans]
    heapq.heapify(queue)
    for _ in range(_MAX_SPLITS):
        if not queue or -queue[0][0] <= best:
            break
        _, first, last = heapq.heappop(queue)
        middle = (first + last) // 2
        best = max(best, curve(middle))
        for span in ((first, middle), (middle, last)):
            if span[1] - span[0] > 1:
                heapq.heappush(queue, (-bounds(pieces, *span)[1], *span))
    return best
