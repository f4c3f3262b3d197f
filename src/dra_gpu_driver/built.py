"""Where the package's build put the limiter, the simulator's binaries, the chart and the examples."""

from pathlib import Path

BUILT = Path(__file__).parent / "_built"
