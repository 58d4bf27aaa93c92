"""Times training on this machine, beside the machine's measured limits."""

from partition.benchmark.cores import all_devices
from partition.benchmark.scores import BenchOptions, bench
