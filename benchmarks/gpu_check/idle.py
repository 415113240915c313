"""How long the card waits for the host."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity

MOST_IDLE = 0.05
_LONG_GAP = 10  # microseconds: longer than the card takes to go from one queued kernel to the next


def idle_share(spans: list[tuple[float, float]], least_gap: float = 0) -> float:
    """Of the middle half of a run, whose steps are steady: the share in gaps over `least_gap` between the spans."""
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    low, high, idle, busy_until = first + (last - first) / 4, last - (last - first) / 4, 0.0, first
    for start, end in sorted(spans):
        if start - busy_until > least_gap:
            idle += max(min(start, high) - max(busy_until, low), 0)
        busy_until = max(busy_until, end)
    return idle / (high - low)


def idleness(run: Callable[[], object]) -> str:
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return "not measured, since this build of torch cannot profile a GPU"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        run()
    events = (event for event in profile.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA)
    if not (spans := [(event.time_range.start, event.time_range.end) for event in events]):
        return "not measured, since the profiler saw no kernel (CUPTI may be missing or forbidden)"
    share = idle_share(spans)
    verdict = f"{'under' if share < MOST_IDLE else 'MISSES'} the aim, {MOST_IDLE:.0%}"
    return f"{share:.1%} ({verdict}); {idle_share(spans, _LONG_GAP):.1%} is in gaps over {_LONG_GAP} us"
