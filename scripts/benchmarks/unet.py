"""The zoo's U-Net on 16 devices beside one, by the compiler's count. Nothing is allocated."""

import math
import re

from partition.models import unet
from timing import meets

import partition as pt
from partition.verification.compiled import compile_step, memory_bytes, sent_bytes

DEVICES = 16

pt.use_cpu_devices(DEVICES)
memory = {}
for devices in (1, DEVICES):
    plan = pt.plan(unet.model, devices, 1)
    step, predicted = compile_step(plan), plan.summary()["memory_bytes"][0]
    memory[devices] = memory_bytes(step)
    print(
        f"{devices:>2} devices: {memory[devices] / 1e6:,.0f} MB each ({predicted / 1e6:,.0f} MB "
        f"predicted), {sent_bytes(step, devices) / 1e6:,.0f} MB sent"
    )
results = " ".join(re.findall(r"= (.*) (?:all-gather|all-to-all)\(", step.as_text()))
gathered = sum(math.prod(map(int, x.split(","))) for x in re.findall(r"\[([\d,]+)\]", results))
print(f"values that are gathered: {gathered:,}")
shrinks = meets("memory of one device over that of 16", memory[1] / memory[DEVICES], 12)
raise SystemExit(not shrinks or gathered > 0)
