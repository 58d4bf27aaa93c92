"""The arithmetic of one device, on arrays `[site, feature, batch]`. Nothing here knows of plans.

A table `[sites, taps]` gives the input site under each tap of each output site, or -1 for none.
A `Ragged` table does so for a graph. `operations` has what layers call, and the other back ends
override `Portable`. The planner reads the back ends' `costs`, so this file imports nothing.
"""
