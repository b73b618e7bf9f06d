"""Time, peak memory and table rows."""

import ctypes
import gc
import re
import time
from pathlib import Path


def time_call(function):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def measure_min_seconds(function, budget=0.6):
    """The least time of as many calls as fit in the budget; two unless one is slow."""
    times = [time_call(function)[1]]
    while sum(times) < budget or (len(times) < 2 and times[0] < 3):
        times.append(time_call(function)[1])
    return min(times)


def _read_resident_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def profile_call(function):
    """One call's result, seconds, and peak resident MB above the start. Needs Linux."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # else freed pages are reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _read_resident_mb("VmRSS")
    result, elapsed = time_call(function)
    return result, elapsed, _read_resident_mb("VmHWM") - before


def measure_peak_mb(function):
    return profile_call(function)[2]


def print_row(*cells):
    """Print one row of a Markdown table."""
    texts = [
        (f"{cell:.3g}" if abs(cell) < 1000 else f"{cell:,.0f}") if isinstance(cell, float) else cell
        for cell in cells
    ]
    print("|", " | ".join(map(str, texts)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
